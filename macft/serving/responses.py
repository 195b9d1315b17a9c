"""The bodies of responses, and the events of streamed ones, in OpenAI's form."""

import base64
import json
import secrets
import time
from collections.abc import AsyncIterator
from itertools import accumulate

import numpy as np

from macft.data.chat.replies import Reply
from macft.data.chat.tool_call_parser import ToolCall
from macft.inference.reranking import best_first
from macft.json_types import JsonObject
from macft.serving.errors import ApiError
from macft.serving.jobs import Choice, GenerationJob
from macft.serving.schemas import RerankBody
from macft.serving.texts_job import TextResult, TextsJob
from macft.tasks.task import Prediction


def model_object(model_id: str, created: int) -> JsonObject:
    """Returns a model's entry for /v1/models."""
    return {"id": model_id, "object": "model", "created": created, "owned_by": "macft"}


def embeddings(job: TextsJob, vectors: list[TextResult], *, as_base64: bool) -> JsonObject:
    """Returns the response of /v1/embeddings. In base64, a vector is its little-endian float32 bytes."""
    items = []
    for vector, is_truncated in zip(vectors, job.is_truncated):
        assert isinstance(vector, np.ndarray)
        embedding = base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_base64 else vector.tolist()
        items.append({"object": "embedding", "embedding": embedding, "truncated": is_truncated})
    return _result_list(job, items)


def classifications(job: TextsJob, predictions: list[Prediction]) -> JsonObject:
    """Returns the response of /v1/classify."""
    items = []
    for prediction, is_truncated in zip(predictions, job.is_truncated):
        items.append({"object": "classification", **prediction, "truncated": is_truncated})
    return _result_list(job, items)


def ranking(job: TextsJob, body: RerankBody, predictions: list[TextResult]) -> JsonObject:
    """Returns the response of /v1/rerank, with the best document first."""
    scores = [prediction["value"] for prediction in predictions if isinstance(prediction, dict)]
    texts = body.texts
    results = []
    for index in best_first(scores)[: body.top_n]:
        result = {"index": index, "relevance_score": scores[index], "truncated": job.is_truncated[index]}
        if body.return_documents:
            result["document"] = {"text": texts[index]}
        results.append(result)
    return {"id": f"rerank-{secrets.token_hex(12)}", "model": job.model_id, "results": results, "usage": _usage_of(job)}


def _usage_of(job: TextsJob) -> JsonObject:
    return {"prompt_tokens": job.prompt_tokens, "total_tokens": job.prompt_tokens}


def _result_list(job: TextsJob, items: list[JsonObject]) -> JsonObject:
    return {
        "object": "list",
        "model": job.model_id,
        "data": [{"index": index, **item} for index, item in enumerate(items)],
        "usage": _usage_of(job),
    }


def completion(job: GenerationJob, choices: list[Choice]) -> JsonObject:
    """Returns the response of a generating route that does not stream."""
    items = []
    for index, choice in enumerate(choices):
        item = _choice_fields(index, choice.finish_reason)
        item["logprobs"] = _log_probs(job, choice)
        if job.is_chat:
            item["message"] = _message(choice.reply)
        else:
            item["text"] = choice.reply.content
        items.append(item)
    return _envelope(job, "chat.completion") | {"choices": items, "usage": _usage(job, choices)}


async def completion_events(
    job: GenerationJob, choices: list[Choice], later_states: AsyncIterator[list[Choice]]
) -> AsyncIterator[str]:
    """Yields the server-sent events of a streamed response. `choices` is the job's first state."""
    envelope = _envelope(job, "chat.completion.chunk")
    if job.is_chat:
        for index in range(len(choices)):
            opening = _choice_fields(index, None) | {"delta": {"role": "assistant", "content": ""}}
            yield _event(envelope | {"choices": [opening]})

    sent_choices = [Choice(Reply(""), None, 0)] * len(choices)
    try:
        while choices:
            for index, (sent, choice) in enumerate(zip(sent_choices, choices)):
                has_new_log_probs = len(choice.log_probs or ()) > len(sent.log_probs or ())
                if choice.reply != sent.reply or choice.finish_reason != sent.finish_reason or has_new_log_probs:
                    chunk = _choice_chunk(job, index, choice, sent.reply)
                    chunk["logprobs"] = _log_probs(job, choice, sent_count=len(sent.log_probs or ()))
                    yield _event(envelope | {"choices": [chunk]})
            sent_choices = choices
            choices = await anext(later_states, [])
    except ApiError as error:  # The HTTP status has been sent, so the error can only be an event.
        yield _event(error.body)
        return

    if job.body.stream_options and job.body.stream_options.include_usage:
        yield _event(envelope | {"choices": [], "usage": _usage(job, sent_choices)})
    yield "data: [DONE]\n\n"


def _event(payload: JsonObject) -> str:
    return f"data: {json.dumps(payload)}\n\n"


def _envelope(job: GenerationJob, chat_object_type: str) -> JsonObject:
    """Returns the fields that open a response, and that every chunk of a stream repeats."""
    if job.is_chat:
        id_prefix = "chatcmpl-"
        object_type = chat_object_type
    else:
        id_prefix = "cmpl-"
        object_type = "text_completion"
    return {"id": _new_id(id_prefix), "object": object_type, "created": int(time.time()), "model": job.model_id}


def _new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def _usage(job: GenerationJob, choices: list[Choice]) -> JsonObject:
    completion_tokens = sum(choice.num_tokens for choice in choices)
    return {
        "prompt_tokens": job.prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": job.prompt_tokens + completion_tokens,
    }


def _choice_fields(index: int, finish_reason: str | None) -> JsonObject:
    return {"index": index, "logprobs": None, "finish_reason": finish_reason}


def _log_probs(job: GenerationJob, choice: Choice, sent_count: int = 0) -> JsonObject | None:
    """Returns the log-probabilities of a choice's tokens after the first `sent_count`, in its route's form."""
    if choice.log_probs is None:
        return None
    entries = choice.log_probs[sent_count:]
    if job.is_chat:
        return {"content": entries}
    offsets = list(accumulate((len(entry["token"]) for entry in choice.log_probs), initial=0))
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        # Several parts of characters have the same text. In reverse, the likeliest of them is the one that stays.
        "top_logprobs": [{top["token"]: top["logprob"] for top in entry["top_logprobs"][::-1]} for entry in entries],
        "text_offset": offsets[sent_count:-1],
    }


def _message(reply: Reply) -> JsonObject:
    """Returns the assistant's complete message."""
    message: JsonObject = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["content"] = reply.content or None
        message["tool_calls"] = [_tool_call(call) for call in reply.calls]
    return message


def _choice_chunk(job: GenerationJob, index: int, choice: Choice, sent: Reply) -> JsonObject:
    """Returns what a streamed choice has gained since `sent` went to the client."""
    chunk = _choice_fields(index, choice.finish_reason)
    reply = choice.reply
    new_content = reply.content[len(sent.content) :]
    if not job.is_chat:
        chunk["text"] = new_content
        return chunk

    delta: JsonObject = {}
    if new_content:
        delta["content"] = new_content
    new_reasoning = reply.reasoning[len(sent.reasoning) :]
    if new_reasoning:
        delta["reasoning_content"] = new_reasoning
    if reply.calls:  # Calls are parsed only once the completion has ended, so they all come in its last chunk.
        delta["tool_calls"] = [{"index": position, **_tool_call(call)} for position, call in enumerate(reply.calls)]
    chunk["delta"] = delta
    return chunk


def _tool_call(call: ToolCall) -> JsonObject:
    arguments = json.dumps(call["arguments"], ensure_ascii=False)
    return {"id": _new_id("call_"), "type": "function", "function": {"name": call["name"], "arguments": arguments}}
