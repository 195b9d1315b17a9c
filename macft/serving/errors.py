"""The error with which the server refuses a request, in OpenAI's form."""

from starlette.responses import JSONResponse

from macft.json_types import JsonObject

_TYPES_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """An error for the client. `code` is OpenAI's name for its cause, and `param` is the request's key at fault."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        error_type = _TYPES_BY_STATUS.get(status, "invalid_request_error")
        if status >= 500:
            error_type = "server_error"
        self.status = status
        self.body: JsonObject = {"error": {"message": message, "type": error_type, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        """Returns the HTTP response that reports this error."""
        return JSONResponse(self.body, self.status, _HEADERS_BY_STATUS.get(self.status))
