"""What a request may hold. Any other key might change the answer, and is refused by name."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from macft.backends.decoding.sampling import Sampling
from macft.errors import MacftError

MOST_ANSWERS, MOST_TEXTS, MOST_TOOLS, USUAL_MAX_TOKENS = 64, 2048, 128, 2048
TokenIds = Annotated[list[NonNegativeInt], Field(min_length=1)]

_BOOKKEEPING = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
    *("request_id", "priority", "keep_alive", "cache_prompt", "id_slot", "timings_per_token"),
}
"""They change no answer."""
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "top_a", "min_tokens", "mirostat"), (0,)),
    **dict.fromkeys(("repetition_penalty", "repeat_penalty", "length_penalty", "typical_p", "best_of"), (1,)),
    **dict.fromkeys(("logprobs", "top_logprobs", "echo", "ignore_eos", "use_beam_search"), (False,)),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}
"""Clients send these as their defaults, and they ask for what macft does anyway."""
_WAYS_OUT = dict.fromkeys(
    ("chat_template_kwargs", "enable_thinking", "reasoning_effort"),
    "Give the template's variables when the server starts, as in data.template_options.enable_thinking=false.",
)


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)


class Body(Strict):
    model: str

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            body = cls.model_validate_json(content)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            key = str(problem["loc"][0]) if problem["loc"] else None
            raise ApiError(400, f"{key or 'The body'}: {problem['msg'][:200]}.", param=key) from None
        for key, value in (body.model_extra or {}).items():
            if value not in (None, [], {}, *_NEUTRAL_VALUES.get(key, ())) and key not in _BOOKKEEPING:
                message = f"{key[:100]} is not supported. {_WAYS_OUT.get(key, 'Leave it out.')}"
                raise ApiError(400, message, "unsupported_parameter", key[:100])
        return body


class StreamOptions(Strict):
    include_usage: bool | None = None


class Generation(Body):
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: NonNegativeInt | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_ANSWERS)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def samplings(self) -> list[Sampling]:
        """One for each of a prompt's answers."""
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        tokens, top_p = self.max_completion_tokens or self.max_tokens or USUAL_MAX_TOKENS, self.top_p
        seeds = [None if self.seed is None else (self.seed + number) % (1 << 64) for number in range(self.n or 1)]
        try:
            return [
                Sampling(tokens, self.temperature or 0.0, seed, 1.0 if top_p is None else top_p, self.top_k or 0, stop)
                for seed in seeds
            ]
        except MacftError as error:
            raise ApiError(400, str(error), param="stop") from None


class Function(Strict):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]


class Tool(Strict):
    type: Literal["function"] = "function"
    function: Function


class Chat(Generation):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    tools: Annotated[list[Tool], Field(max_length=MOST_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None


class Completion(Generation):
    prompt: str | TokenIds | Annotated[list[str] | list[TokenIds], Field(min_length=1)]


class Texts(Body):
    input: str | TokenIds | Annotated[list[str] | list[TokenIds], Field(min_length=1, max_length=MOST_TEXTS)]


class Embeddings(Texts):
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveInt | None = None


def listed(given: Any) -> list[str | list[int]]:
    """A prompt or an input may be one or several, and each a text or its tokens."""
    return [given] if isinstance(given, str) or isinstance(given[0], int) else list(given)
