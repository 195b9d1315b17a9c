"""The checks that every request must pass before it reaches a route: its host, its key, its size and the queue."""

import asyncio
import secrets

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from macft.serving.access import Access
from macft.serving.errors import ApiError

MAX_BODY_BYTES = 2 << 20
MAX_BODY_BYTES_WITH_IMAGES = 32 << 20
MAX_OPEN_REQUESTS = 256
MAX_OPEN_BYTES = MAX_OPEN_REQUESTS * MAX_BODY_BYTES
"""The most that all open requests' bodies may hold together."""
BODY_TIMEOUT_SECONDS = 30


class Guard:
    """ASGI middleware that checks a request, reads its body, and abandons its jobs if the client disconnects.

    A route finds the body in `request.state.body`, and lists the jobs that it starts in `request.state.jobs`.
    """

    def __init__(self, app: ASGIApp, api_key: str | None, access: Access | None, *, takes_images: bool = False) -> None:
        """Only a server on loopback has an `access`. Any other has a key."""
        self._app = app
        self._api_key = api_key
        self._access = access
        self._max_body_bytes = MAX_BODY_BYTES_WITH_IMAGES if takes_images else MAX_BODY_BYTES
        self._open_requests = 0
        self._open_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        request.state.body_bytes = 0
        self._open_requests += 1
        try:
            self._check_host(request)
            self._check_api_key(request)
            self._check_queue()
            request.state.body = await self._read_body(request)
            request.state.jobs = []
            await self._respond_until_disconnect(request, send)
        except ApiError as error:
            response = error.response()
            await response(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self._open_requests -= 1
            self._open_bytes -= request.state.body_bytes

    def _check_host(self, request: Request) -> None:
        # A web page can reach a port on loopback, and under a host name of its own it could read the responses too.
        if not self._access:
            return
        if not self._access.allows_host(request.headers.get("host", "")):
            message = "This server accepts only a Host that is localhost, or that --allow-host names."
            raise ApiError(403, message, "invalid_host")
        if not all(map(self._access.allows_origin, request.headers.getlist("origin"))):
            message = "This server accepts only an Origin that is localhost, or that --allow-origin names."
            raise ApiError(403, message, "invalid_host")

    def _check_api_key(self, request: Request) -> None:
        if not self._api_key:
            return
        scheme, _, sent_key = request.headers.get("authorization", "").partition(" ")
        # Starlette decodes headers as Latin-1, so encoding the key that way gives the bytes that were sent.
        is_right_key = secrets.compare_digest(sent_key.encode("latin-1"), self._api_key.encode())
        if scheme.lower() != "bearer" or not is_right_key:
            raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")

    def _check_queue(self) -> None:
        if self._open_requests > MAX_OPEN_REQUESTS:
            raise ApiError(429, f"The server is busy with {MAX_OPEN_REQUESTS} requests. Try again soon.", "queue_full")

    async def _respond_until_disconnect(self, request: Request, send: Send) -> None:
        """Runs the route, and cancels it if the client disconnects first."""

        async def receive_nothing() -> Message:
            # The route's body has been read, and only the task below may listen for the disconnect.
            return await asyncio.Future()

        async def wait_for_disconnect() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass

        responding = asyncio.ensure_future(self._app(request.scope, receive_nothing, send))
        disconnecting = asyncio.create_task(wait_for_disconnect())
        try:
            await asyncio.wait([responding, disconnecting], return_when=asyncio.FIRST_COMPLETED)
            if responding.done():
                responding.result()  # This raises any error of the route's.
        finally:
            for job in request.state.jobs:
                job.is_abandoned = True
            responding.cancel()
            disconnecting.cancel()

    async def _read_body(self, request: Request) -> bytes:
        """Reads a request's body, and refuses one that is too large or too slow."""
        self._check_body_size(int(request.headers.get("content-length", 0)))
        content = bytearray()
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                async for chunk in request.stream():
                    content += chunk
                    self._check_body_size(len(content))  # A chunked request has no Content-Length.
                    self._hold(request, len(chunk))
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {BODY_TIMEOUT_SECONDS} seconds.") from None
        return bytes(content)

    def _check_body_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise ApiError(413, f"The body is over the limit of {self._max_body_bytes >> 20} MiB.", "body_too_large")

    def _hold(self, request: Request, size: int) -> None:
        request.state.body_bytes += size
        self._open_bytes += size
        if self._open_bytes > MAX_OPEN_BYTES:
            raise ApiError(429, "The server holds too many large requests. Try again soon.", "queue_full")
