"""The routes under /v1. Each parses its request, gives the worker a job, and waits for the result."""

import time
from typing import cast

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from macft.errors import MacftError
from macft.inference.abstention import check_min_confidence, with_abstentions
from macft.serving import responses
from macft.serving.errors import ApiError
from macft.serving.jobs import GenerationJob
from macft.serving.schemas import ChatBody, ClassifyBody, CompletionBody, EmbeddingsBody, RerankBody
from macft.serving.texts_job import TextsJob
from macft.serving.worker import AnyJob, Worker
from macft.tasks.task import Prediction


def make_app(worker: Worker) -> Starlette:
    """Returns the ASGI application. It must run behind a `Guard`, which reads each request's body for it."""
    endpoints = _Endpoints(worker)
    routes = [
        Route("/v1/chat/completions", endpoints.chat_completions, methods=["POST"]),
        Route("/v1/completions", endpoints.completions, methods=["POST"]),
        Route("/v1/embeddings", endpoints.embeddings, methods=["POST"]),
        Route("/v1/classify", endpoints.classify, methods=["POST"]),
        Route("/v1/rerank", endpoints.rerank, methods=["POST"]),
        Route("/v1/models", endpoints.list_models),
        Route("/v1/models/{id:path}", endpoints.retrieve_model),
    ]
    return Starlette(routes=routes, exception_handlers={ApiError: _error_response, HTTPException: _error_response})


class _Endpoints:
    """The handlers of the routes, which run in the HTTP thread."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._started_at = int(time.time())

    async def list_models(self, _: Request) -> Response:
        models = [responses.model_object(model_id, self._started_at) for model_id in self._worker.sessions]
        return JSONResponse({"object": "list", "data": models})

    async def retrieve_model(self, request: Request) -> Response:
        model_id = request.path_params["id"]
        self._worker.check_model_id(model_id)
        return JSONResponse(responses.model_object(model_id, self._started_at))

    async def chat_completions(self, request: Request) -> Response:
        return await self._generate(request, ChatBody.parse(request.state.body))

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody.parse(request.state.body))

    async def embeddings(self, request: Request) -> Response:
        body = EmbeddingsBody.parse(request.state.body)
        job = TextsJob(body, _address(request))
        self._submit(request, job)
        vectors = await anext(job.states())
        return JSONResponse(responses.embeddings(job, vectors, as_base64=body.encoding_format == "base64"))

    async def classify(self, request: Request) -> Response:
        body = ClassifyBody.parse(request.state.body)
        self._worker.check_model_id(body.model)
        task = self._worker.sessions[body.model].task
        try:
            check_min_confidence(task, body.min_confidence)
        except MacftError as error:
            raise ApiError(400, str(error), param="min_confidence") from None
        job = TextsJob(body, _address(request))
        self._submit(request, job)
        predictions = cast(list[Prediction], await anext(job.states()))
        predictions = with_abstentions(task, predictions, body.min_confidence)
        return JSONResponse(responses.classifications(job, predictions))

    async def rerank(self, request: Request) -> Response:
        body = RerankBody.parse(request.state.body)
        job = TextsJob(body, _address(request))
        self._submit(request, job)
        predictions = await anext(job.states())
        return JSONResponse(responses.ranking(job, body, predictions))

    async def _generate(self, request: Request, body: ChatBody | CompletionBody) -> Response:
        job = GenerationJob(body, _address(request))
        self._submit(request, job)
        states = job.states()
        # A stream starts only after the first state, so that a refusal can still have its own HTTP status.
        choices = await anext(states)
        if not body.stream:
            return JSONResponse(responses.completion(job, choices))
        events = responses.completion_events(job, choices, states)
        return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")

    def _submit(self, request: Request, job: AnyJob) -> None:
        request.state.jobs.append(job)  # The guard abandons these when the client disconnects.
        self._worker.submit(job)


def _address(request: Request) -> str:
    """Returns the client's address, without the port, which is another for each of its connections."""
    return request.client.host if request.client else ""


async def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # Starlette raises it for an unknown path or method.
        error = ApiError(error.status_code, f"{error.detail}. The routes are under /v1.")
    assert isinstance(error, ApiError)
    return error.response()
