"""The routes, and their answers in OpenAI's form."""

import base64
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from macft.data.chat.replies import Reply
from macft.serving import bodies
from macft.serving.bodies import ApiError
from macft.serving.guard import refusal
from macft.serving.jobs import Choice, GenerationJob, Job, TextsJob
from macft.serving.worker import Worker

Record = dict[str, Any]


def make_app(worker: Worker) -> Starlette:
    cards = {
        name: {"id": name, "object": "model", "created": int(time.time()), "owned_by": "macft"}
        for name in worker.runners
    }

    def submitted(request: Request, job: Job) -> AsyncIterator[Any]:
        request.state.jobs.append(job)
        worker.submit(job)
        return job.states()

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(cards.values())})

    async def model(request: Request) -> Response:
        worker.check_model(request.path_params["id"])
        return JSONResponse(cards[request.path_params["id"]])

    def generating(kind: type[bodies.Chat | bodies.Completion]) -> Callable[[Request], Any]:
        async def route(request: Request) -> Response:
            job = GenerationJob(kind.parse(request.state.body))
            states = submitted(request, job)
            first = await anext(states)  # Until then, a refusal can still have its own status.
            if job.body.stream:
                return StreamingResponse(
                    _events(job, first, states), 200, {"Cache-Control": "no-cache"}, "text/event-stream"
                )
            choices = [_piece(job, index, Reply(""), choice, "message") for index, choice in enumerate(first)]
            return JSONResponse(_head(job, "") | {"choices": choices, "usage": _usage(job, first)})

        return route

    async def embeddings(request: Request) -> Response:
        job = TextsJob(body := bodies.Embeddings.parse(request.state.body))
        vectors = await anext(submitted(request, job))
        is_packed = body.encoding_format == "base64"
        values = (
            base64.b64encode(own.astype("<f4").tobytes()).decode() if is_packed else own.tolist() for own in vectors
        )
        return _listing(job, [{"object": "embedding", "embedding": own} for own in values])

    async def classify(request: Request) -> Response:
        job = TextsJob(bodies.Texts.parse(request.state.body))
        predictions = await anext(submitted(request, job))
        return _listing(
            job, [{"object": "classification", **own, "truncated": cut} for own, cut in zip(predictions, job.is_cut)]
        )

    async def refused(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{error.detail}. The routes are under /v1.")
        assert isinstance(error, ApiError)
        return refusal(error)

    posted = {"chat/completions": generating(bodies.Chat), "completions": generating(bodies.Completion)}
    posted |= {"embeddings": embeddings, "classify": classify}
    routes = [Route(f"/v1/{path}", route, methods=["POST"]) for path, route in posted.items()]
    routes += [Route("/v1/models", models), Route("/v1/models/{id:path}", model)]
    return Starlette(routes=routes, exception_handlers={ApiError: refused, HTTPException: refused})


def _listing(job: TextsJob, items: list[Record]) -> Response:
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), job.prompt_tokens)
    data = [{"index": index, **item} for index, item in enumerate(items)]
    return JSONResponse({"object": "list", "model": job.model, "data": data, "usage": usage})


def _head(job: GenerationJob, suffix: str) -> Record:
    prefix, kind = (
        ("chatcmpl", f"chat.completion{suffix}") if isinstance(job.body, bodies.Chat) else ("cmpl", "text_completion")
    )
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": job.model}


def _usage(job: GenerationJob, choices: list[Choice]) -> Record:
    written = sum(choice.tokens for choice in choices)
    return {
        "prompt_tokens": job.prompt_tokens,
        "completion_tokens": written,
        "total_tokens": job.prompt_tokens + written,
    }


def _piece(job: GenerationJob, index: int, sent: Reply, choice: Choice, key: str) -> Record:
    """What the choice has beyond `sent`. `key` is `message` for a whole answer, and `delta` in a stream."""
    reply, common = choice.reply, {"index": index, "logprobs": None, "finish_reason": choice.finish_reason}
    content, reasoning = reply.content[len(sent.content) :], reply.reasoning[len(sent.reasoning) :]
    if not isinstance(job.body, bodies.Chat):
        return common | {"text": content}
    calls = [
        ({"index": number} if key == "delta" else {})
        | {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
        | {"function": {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}}
        for number, call in enumerate(reply.calls)
    ]
    message: Record = {"role": "assistant", "content": content or (None if calls else "")} if key == "message" else {}
    parts = {"content": content, "reasoning_content": reasoning, "tool_calls": calls}
    return common | {key: message | {name: part for name, part in parts.items() if part}}


async def _events(job: GenerationJob, choices: list[Choice], states: AsyncIterator[list[Choice]]) -> AsyncIterator[str]:
    head, sent = _head(job, ".chunk"), [Choice(Reply(""), None, 0)] * len(choices)

    def event(record: Record) -> str:
        return f"data: {json.dumps(record)}\n\n"

    for index in range(len(choices)) if isinstance(job.body, bodies.Chat) else ():
        opening = {
            "index": index,
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        yield event(head | {"choices": [opening]})
    try:
        while choices:
            for index, (before, now) in enumerate(zip(sent, choices)):
                if (now.reply, now.finish_reason) != (before.reply, before.finish_reason):
                    yield event(head | {"choices": [_piece(job, index, before.reply, now, "delta")]})
            sent, choices = choices, await anext(states, [])
    except ApiError as error:
        yield event(error.body)
        return
    if job.body.stream_options and job.body.stream_options.include_usage:
        yield event(head | {"choices": [], "usage": _usage(job, sent)})
    yield "data: [DONE]\n\n"
