"""A request's work. `begin` and `advance` run in the model's thread, and the server's reads only what they publish."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from macft.data.chat.conversations import read_conversation
from macft.data.chat.replies import Reply
from macft.data.chat.turns import Tools
from macft.data.reading.rows import BadRow, SkipRow, is_missing
from macft.inference.answers import Answer
from macft.inference.runner import Runner
from macft.models.tokenization.tokenizer import MOST_CHARACTERS_PER_TOKEN
from macft.serving import bodies
from macft.serving.bodies import ApiError, listed


class Job:
    def __init__(self, model: str) -> None:
        self.model, self.is_abandoned, self.prompt_tokens = model, False, 0
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._latest: tuple[Any, bool] = None, False

    def publish(self, state: Any, is_last: bool) -> None:
        """Only the latest is kept, so a client that reads slowly holds no more than its answer."""
        self._latest = state, is_last
        self._loop.call_soon_threadsafe(self._changed.set)

    async def states(self) -> AsyncIterator[Any]:
        is_last = False
        while not is_last:
            await self._changed.wait()
            self._changed.clear()
            state, is_last = self._latest
            if isinstance(state, ApiError):
                self._latest = None, True  # Its traceback will lead back here.
                raise state
            yield state


@dataclass(frozen=True)
class Choice:
    reply: Reply
    finish_reason: str | None
    tokens: int


class GenerationJob(Job):
    """Its state is a `Choice` for each answer."""

    def __init__(self, body: bodies.Chat | bodies.Completion) -> None:
        super().__init__(body.model)
        self.body, self.answers = body, list[Answer]()
        self._tools: Tools = None
        self._begun_with, self._asked_length = "", 0

    def begin(self, runner: Runner) -> None:
        body, samplings = self.body, self.body.samplings()
        if isinstance(body, bodies.Chat):
            prompts = [self._chat_prompt(runner, body)]
        elif len(given := listed(body.prompt)) * len(samplings) > bodies.MOST_ANSWERS:
            raise ApiError(400, f"A request may ask for up to {bodies.MOST_ANSWERS} answers.", param="prompt")
        else:
            prompts = [
                _checked(runner, own, "prompt") if isinstance(own, list) else _text_prompt(runner, own) for own in given
            ]
        for prompt in prompts:
            _check_length(len(prompt), runner.source.model.architecture.context - 1)
        # A call that has been begun for the model is continued, as a plain prompt is.
        opens_turn = isinstance(body, bodies.Chat) and not self._begun_with
        self.answers = [
            runner.answer(prompt, sampling, opens_turn=opens_turn) for prompt in prompts for sampling in samplings
        ]
        self.prompt_tokens = sum(map(len, prompts))

    def advance(self, runner: Runner) -> bool:
        """After a pass. Returns whether it is over."""
        if any(answer.finish_reason == "error" for answer in self.answers):
            raise ApiError(500, "The model's output is not finite. Start the server with machine.dtype=float32.")
        is_over = all(answer.finish_reason for answer in self.answers)
        if is_over or self.body.stream:
            self.publish([self._choice(runner, answer) for answer in self.answers], is_over)
        return is_over

    def _choice(self, runner: Runner, answer: Answer) -> Choice:
        reason, reply = answer.finish_reason, Reply(answer.text)
        if isinstance(self.body, bodies.Chat):
            prompt = answer.tokens[: self._asked_length]
            reply = runner.replies.read(prompt, self._begun_with + answer.text, self._tools, is_whole=bool(reason))
            del reply.calls[1 if self.body.parallel_tool_calls is False else len(reply.calls) :]
        tokens = len(answer.tokens) - answer.prompt_length + (answer.stop_token is not None)
        return Choice(reply, "tool_calls" if reply.calls and reason == "stop" else reason, tokens)

    def _chat_prompt(self, runner: Runner, body: bodies.Chat) -> list[int]:
        tools = [tool.model_dump() for tool in body.tools or ()] if body.tool_choice != "none" else []
        _check_characters(runner, len(str((body.messages, tools))))
        try:
            chat = read_conversation(body.messages, tools=tools)
            prompt, self._tools = runner.chat_tokens(chat), chat.tools
        except (SkipRow, BadRow) as problem:
            raise ApiError(400, f"Cannot use these messages: {problem}.", param="messages") from None
        self._asked_length, choice, syntax = len(prompt), body.tool_choice, runner.replies.syntax if tools else None
        if tools and not syntax:
            raise ApiError(400, "macft cannot read calls in the form of this model's chat template.", param="tools")
        if choice in ("auto", "none", None):
            return prompt
        name = choice.function.name if isinstance(choice, bodies.Tool) else ""
        if not syntax or (name and name not in [tool["function"]["name"] for tool in tools]):
            raise ApiError(
                400, "tool_choice asks for a call of a tool that is not among the tools.", param="tool_choice"
            )
        self._begun_with = syntax.lead + name  # The model is left to finish a call that has been begun for it.
        return prompt + runner.source.model.tokenizer.encode_inside([self._begun_with])[0]


class TextsJob(Job):
    """Its state is a prediction or a vector for each text."""

    def __init__(self, body: bodies.Texts) -> None:
        super().__init__(body.model)
        self.body, self.texts, self.is_cut = body, list[str](), list[bool]()
        self.results: list[Any] = []

    @property
    def embeds(self) -> bool:
        return isinstance(self.body, bodies.Embeddings)

    def begin(self, runner: Runner) -> None:
        tokenizer, body, size = runner.source.model.tokenizer, self.body, runner.source.model.architecture.hidden_size
        if isinstance(body, bodies.Embeddings) and body.dimensions not in (None, size):
            raise ApiError(400, f"This model's embeddings have {size:,} dimensions.", param="dimensions")
        if not self.embeds and not runner.source.metadata.labels:
            raise ApiError(400, f"The model {self.model} is no classifier.", param="model")
        given = listed(body.input)
        self.texts = [own for own in given if isinstance(own, str)]
        if len(self.texts) < len(given):
            raise ApiError(
                400,
                "Send the input as text. Token ids are usually those of OpenAI's vocabulary, and not of this model's. "
                "In LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False.",
                param="input",
            )
        if any(map(is_missing, self.texts)):
            raise ApiError(400, "An input is empty.", param="input")
        _check_characters(runner, max(map(len, self.texts)))
        frame, limit = sum(map(len, tokenizer.frame)), runner.reading().max_length
        lengths = [frame + len(tokens) for tokens in tokenizer.encode(self.texts)]
        if self.embeds:
            _check_length(max(lengths), limit)
        self.prompt_tokens, self.is_cut = sum(min(n, limit) for n in lengths), [n > limit for n in lengths]


def _text_prompt(runner: Runner, text: str) -> list[int]:
    _check_characters(runner, len(text))
    return runner.text_tokens(text)


def _checked(runner: Runner, tokens: list[int], key: str) -> list[int]:
    if max(tokens) >= (size := runner.source.model.architecture.vocab_size):
        raise ApiError(400, f"This model has only {size:,} tokens.", param=key)
    return tokens


def _check_characters(runner: Runner, count: int) -> None:
    """Spares tokenizing what cannot fit."""
    if count > MOST_CHARACTERS_PER_TOKEN * (context := runner.source.model.architecture.context):
        raise ApiError(
            400, f"The input is far longer than the model's context of {context:,} tokens.", "context_length_exceeded"
        )


def _check_length(tokens: int, limit: int) -> None:
    if tokens > limit:
        raise ApiError(
            400, f"The input has {tokens:,} tokens, and this model takes {limit:,}.", "context_length_exceeded"
        )
