"""The work of one request, which passes between two threads.

The HTTP thread makes a job and waits for its states. The worker's thread calls `begin` and `advance`, and publishes
those states.
"""

import asyncio
import traceback
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

from macft.data.chat.conversations import read_conversation
from macft.data.chat.images import without_images
from macft.data.chat.replies import Reply
from macft.data.chat.tools import Tools
from macft.data.examples import Tokens
from macft.data.reading.rows import BadRow, SkipRow
from macft.errors import MacftError
from macft.inference.generation.completions import TextCompletion
from macft.inference.session import InferenceSession
from macft.inference.structured.tool_calls import AllowedCalls
from macft.json_types import JsonObject
from macft.models.tokenization.tokenizer import MOST_CHARACTERS_PER_TOKEN
from macft.notices import notice
from macft.serving.errors import ApiError
from macft.serving.schemas import (
    MAX_COMPLETIONS,
    MAX_IMAGES,
    MAX_PIXELS,
    Body,
    ChatBody,
    CompletionBody,
    Tool,
    as_batch,
)
from macft.serving.template_options import template_options

State = TypeVar("State")


class Job(Generic[State]):
    """Carries a request's progress from the worker's thread to the HTTP thread, in which it must be made."""

    def __init__(self, body: Body, address: str) -> None:
        self.model_id = body.model
        self.client = (address, body.end_user)
        """Requests that agree in this have one share of the model between them."""
        self.prompt_tokens = 0
        self.is_abandoned = False
        """The HTTP thread sets this when the client has gone."""
        self._event_loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        # A state, and whether it is the last. They are one value so that the other thread sees both or neither.
        self._latest: tuple[State | ApiError, bool] | None = None

    def publish(self, state: State | ApiError, is_last: bool) -> None:
        """Replaces the latest state. None is queued, so a client that reads slowly holds no more than its result."""
        self._latest = (state, is_last)
        self._event_loop.call_soon_threadsafe(self._changed.set)

    async def states(self) -> AsyncIterator[State]:
        """Yields the latest state whenever it has changed, up to the last one. A published error is raised."""
        is_last = False
        while not is_last:
            await self._changed.wait()
            self._changed.clear()
            assert self._latest
            state, is_last = self._latest
            if isinstance(state, ApiError):
                self._latest = None  # The error's traceback will refer to this job, which would make a cycle.
                raise state
            yield state

    def cancel(self) -> None:
        """Stops any work that the model still has for this job."""


@contextmanager
def errors_fail_jobs(jobs: Iterable[Job], status: int) -> Iterator[None]:
    """Makes an error in the block end these jobs, and not the server. A `MacftError` gets the HTTP `status`.

    `jobs` is read only after an error.
    """
    try:
        yield
        return
    except ApiError as error:
        failure = error.with_traceback(None)  # Its frames would keep this thread's arrays alive.
    except MacftError as error:
        failure = ApiError(status, str(error))
    except Exception:  # noqa: BLE001
        # Anything else is a bug, which one client's request must not turn into an outage for the others. The
        # traceback goes to the log only, since it shows local paths. Ctrl-C is not caught, and ends the server.
        notice(f"A request failed with an internal error.\n{traceback.format_exc()}")
        failure = ApiError(500, "Internal error in macft. The server's log has the details.")
    for job in jobs:
        job.cancel()
        job.publish(failure, is_last=True)


@dataclass(frozen=True)
class Choice:
    """One completion of a request, as far as it has been generated."""

    reply: Reply
    finish_reason: str | None
    num_tokens: int
    log_probs: list[JsonObject] | None = None
    """An entry for each token, in the form that a chat's response has, if the request asks for them."""


class GenerationJob(Job[list[Choice]]):
    """A request to /v1/chat/completions or /v1/completions. Its state is a `Choice` for each completion."""

    def __init__(self, body: ChatBody | CompletionBody, address: str) -> None:
        super().__init__(body, address)
        self.body = body
        self.completions: list[TextCompletion] = []
        self._tools: Tools = None
        self._log_probs: dict[TextCompletion, list[JsonObject]] = {}

    @property
    def is_chat(self) -> bool:
        """Whether the request has messages, and not a plain prompt."""
        return isinstance(self.body, ChatBody)

    def begin(self, session: InferenceSession) -> None:
        """Tokenizes and checks the prompts, and sets `completions` up for the generator."""
        samplings = self.body.samplings()
        _check_token_ids(session, [token for token, _ in samplings[0].logit_bias], "logit_bias")
        if isinstance(self.body, ChatBody):
            session = session.with_template_options(template_options(self.body, session.template))
            prompts = [self._chat_prompt(session, self.body)]
        else:
            prompts = list(map(Tokens.of_prompt, _plain_prompts(session, self.body, len(samplings))))
        context_length = session.source.model.spec.max_position_embeddings
        for prompt in prompts:
            check_length(len(prompt.ids), context_length - 1)

        self._session = session
        for prompt in prompts:
            for sampling in samplings:
                self.completions.append(session.completion_of(prompt, sampling, opens_turn=self.is_chat))
        self.prompt_tokens = sum(len(prompt.ids) for prompt in prompts)
        if isinstance(self.body, ChatBody):
            self._constrain_calls(self.body, prompts[0].ids, samplings[0].schema)
            self._keep_calls_whole(self.body, prompts[0].ids)

    def _keep_calls_whole(self, body: ChatBody, prompt: list[int]) -> None:
        """Lets a stop string end only what comes before any call, and nothing if a call is required."""
        if not self._tools:
            return
        for completion in self.completions:
            if body.requires_call:
                completion.sampling = replace(completion.sampling, stop=())
            else:
                completion.may_stop_after = partial(self._session.replies.is_before_calls, prompt)

    def _constrain_calls(self, body: ChatBody, prompt: list[int], schema: str | None) -> None:
        """Holds the calls to their tools' schemas, if one is required, a tool is strict or the answer has a schema."""
        functions = _callable_functions(body)
        is_strict = any(function.get("strict") for function in functions)
        if not functions or not (body.requires_call or is_strict or schema):
            return
        may_be_several = body.parallel_tool_calls is not False and not isinstance(body.tool_choice, Tool)
        allowed = AllowedCalls(functions, body.requires_call, may_be_several)
        constraints = self._session.constraints
        grammar = constraints.grammar_of_calls(prompt, schema, allowed, self._session.replies)
        for completion in self.completions:
            completion.constraint = constraints.vocabulary.constraint(grammar)
        self._tools = allowed.tools_for_parser()

    def advance(self) -> bool:
        """Publishes what a decoding step has added, if the client is to see it yet. Returns whether the job is done."""
        for completion in self.completions:
            if completion.grammar_failure:
                raise ApiError(400, completion.grammar_failure)
        if any(completion.finish_reason == "error" for completion in self.completions):
            raise ApiError(500, "The model's logits are NaN or infinite. Start the server with machine.dtype=float32.")
        is_done = all(completion.finish_reason for completion in self.completions)
        if is_done or self.body.stream:
            choices = [self._choice(completion) for completion in self.completions]
            self.publish(choices, is_last=is_done)
        return is_done

    def cancel(self) -> None:
        # The generator drops any completion that has a finish reason.
        for completion in self.completions:
            if not completion.finish_reason:
                completion.finish_reason = "cancelled"

    def _choice(self, completion: TextCompletion) -> Choice:
        finish_reason = completion.finish_reason
        if isinstance(self.body, ChatBody):
            reply = self._session.reply_of(completion, self._tools)
            if self.body.parallel_tool_calls is False:
                del reply.calls[1:]
        else:
            reply = Reply(completion.text)

        if reply.calls and finish_reason == "stop":
            finish_reason = "tool_calls"
        num_tokens = len(completion.tokens) - completion.prompt_length
        if completion.stop_token is not None:
            num_tokens += 1
        return Choice(reply, finish_reason, num_tokens, self._log_prob_entries(completion))

    def _log_prob_entries(self, completion: TextCompletion) -> list[JsonObject] | None:
        """Returns an entry for each generated token. As in OpenAI's API, the stop token has none."""
        if completion.sampling.top_log_probs is None:
            return None
        bytes_of = self._session.constraints.vocabulary.bytes_of

        def entry(token: int, log_prob: float) -> JsonObject:
            content = bytes_of(token)
            return {"token": content.decode(errors="replace"), "logprob": log_prob, "bytes": list(content)}

        entries = self._log_probs.setdefault(completion, [])
        generated_count = len(completion.tokens) - completion.prompt_length
        for token, log_prob, top in completion.log_probs[len(entries) : generated_count]:
            entries.append(entry(token, log_prob) | {"top_logprobs": [entry(*rival) for rival in top]})
        return list(entries)  # The HTTP thread reads it while this one goes on.

    def _chat_prompt(self, session: InferenceSession, body: ChatBody) -> Tokens:
        """Renders the messages and tools into token ids."""
        tools = []
        if body.tools and body.tool_choice != "none":
            tools = [tool.model_dump() for tool in body.tools]
        try:
            conversation = read_conversation(body.messages, tools=tools)
            check_characters(session, len(str((without_images(conversation.messages), tools))))
            images = [image for message in conversation.messages for image in message.get("images", ())]
            check_images(session, images, "messages")
            prompt = session.chat_tokens(conversation)
        except (SkipRow, BadRow) as problem:
            raise ApiError(400, f"Cannot use these messages: {problem}.", param="messages") from None
        self._tools = conversation.tools
        if tools and not session.replies.tool_call_parser:
            raise ApiError(400, "macft cannot parse the tool calls of this model's chat template.", param="tools")
        return prompt


def _callable_functions(body: ChatBody) -> list[JsonObject]:
    """Returns the functions that `tool_choice` lets the model call."""
    functions = [tool.function.model_dump() for tool in body.tools or []]
    if body.tool_choice == "none":
        return []
    if not functions and body.requires_call:
        raise ApiError(400, "tool_choice requires a tool call, but the request has no tools.", param="tool_choice")
    if not isinstance(body.tool_choice, Tool):
        return functions
    name = body.tool_choice.function.name
    chosen = [function for function in functions if function["name"] == name]
    if not chosen:
        raise ApiError(400, f"tool_choice names {name}, which is not in tools.", param="tool_choice")
    return chosen


def _plain_prompts(session: InferenceSession, body: CompletionBody, completions_per_prompt: int) -> list[list[int]]:
    """Returns the token ids of each prompt, with no chat template."""
    texts_or_ids = as_batch(body.prompt)
    if len(texts_or_ids) * completions_per_prompt > MAX_COMPLETIONS:
        raise ApiError(400, f"A request may ask for up to {MAX_COMPLETIONS} completions.", param="prompt")
    prompts = []
    for prompt in texts_or_ids:
        if isinstance(prompt, str):
            check_characters(session, len(prompt))
            prompts.append(session.text_tokens(prompt))
        else:
            _check_token_ids(session, prompt, "prompt")
            prompts.append(prompt)
    return prompts


def _check_token_ids(session: InferenceSession, tokens: list[int], param: str) -> None:
    vocab_size = session.source.model.spec.vocab_size
    if max(tokens, default=0) >= vocab_size:
        raise ApiError(400, f"A token id is out of range: this model has {vocab_size:,} tokens.", param=param)


def check_characters(session: InferenceSession, num_characters: int) -> None:
    """Refuses a text so long that it cannot fit in the context, without taking the time to tokenize it."""
    context_length = session.source.model.spec.max_position_embeddings
    if num_characters > MOST_CHARACTERS_PER_TOKEN * context_length:
        message = f"The input is far longer than the model's context of {context_length:,} tokens."
        raise ApiError(400, message, "context_length_exceeded")


def check_images(session: InferenceSession, images: Sequence[object], param: str) -> None:
    """Refuses too many images or pixels, from the files' headers.

    Images are decoded on the model's thread, so these limits bound how long one request can hold up the others.
    """
    if len(images) > MAX_IMAGES:
        raise ApiError(400, f"A request may have up to {MAX_IMAGES} images.", param=param)
    pixels = sum(session.data.prompt_images.pixel_count(image) for image in images)
    if pixels > MAX_PIXELS:
        message = f"A request's images may have {MAX_PIXELS:,} pixels in all, and these have {pixels:,}."
        raise ApiError(400, f"{message} Send smaller copies.", param=param)


def check_length(num_tokens: int, limit: int) -> None:
    if num_tokens > limit:
        message = f"The input has {num_tokens:,} tokens, and this model takes at most {limit:,}."
        raise ApiError(400, message, "context_length_exceeded")
