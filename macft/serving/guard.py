"""What every request must pass: its host, its key, its size, and a place in the queue, held until it leaves."""

import asyncio
import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from macft.serving.bodies import ApiError

MOST_BODY_BYTES, MOST_REQUESTS, BODY_SECONDS = 2 << 20, 256, 30


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def refusal(error: ApiError) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(error.body, error.status, headers)


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, is_local: bool) -> None:
        self._app, self._key, self._is_local, self.held = app, key, is_local, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        self.held += 1
        try:
            self._check(request)
            request.state.body, request.state.jobs = await _body(request), []
            await self._until_it_leaves(request, send)
        except ApiError as error:
            await refusal(error)(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self.held -= 1

    def _check(self, request: Request) -> None:
        # A web page can reach a port on loopback, and under a name of its own it could read the answers too.
        places = [f"//{request.headers.get('host', '')}", *request.headers.getlist("origin")]
        if self._is_local and not all(is_loopback(_host_of(place)) for place in places):
            raise ApiError(
                403, "This server answers only as localhost, and not to web pages from elsewhere.", "invalid_host"
            )
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if self._key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), self._key.encode())
        ):
            raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")
        if self.held > MOST_REQUESTS:
            raise ApiError(429, f"The server already holds {MOST_REQUESTS} requests. Try again soon.", "queue_full")

    async def _until_it_leaves(self, request: Request, send: Send) -> None:
        async def never() -> Message:
            return await asyncio.Future()

        async def hang_up() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass

        answering, watching = (
            asyncio.ensure_future(self._app(request.scope, never, send)),
            asyncio.create_task(hang_up()),
        )
        try:
            await asyncio.wait([answering, watching], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            for job in request.state.jobs:
                job.is_abandoned = True
            answering.cancel()
            watching.cancel()


def _host_of(url: str) -> str | None:
    try:
        return None if "@" in url else urlsplit(url).hostname
    except ValueError:
        return None


async def _body(request: Request) -> bytes:
    too_large, content = (
        ApiError(413, f"The body is over the limit of {MOST_BODY_BYTES >> 20} MiB.", "body_too_large"),
        bytearray(),
    )
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                content += piece
                if len(content) > MOST_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
    return bytes(content)
