"""What the body of a request may hold. Any other key might change the result, so it is refused by name."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from macft.backends.decoding.sampling import Sampling
from macft.errors import MacftError
from macft.inference.structured.schemas import read_schema
from macft.json_types import JsonObject
from macft.serving.errors import ApiError

# Limits for one request.
MAX_COMPLETIONS = 64
MAX_TEXTS = 2048
MAX_TOOLS = 128
MAX_IMAGES = 32
MAX_PIXELS = 100_000_000
MAX_TOP_LOGPROBS = 20
MAX_BIASED_TOKENS = 1024
DEFAULT_MAX_TOKENS = 2048

TokenIds = Annotated[list[NonNegativeInt], Field(min_length=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
LogitBias = dict[Annotated[str, Field(pattern=r"^(0|[1-9][0-9]{0,8})$")], Annotated[float, Field(ge=-100, le=100)]]
# A client's value becomes a part of the template's text, so it is kept to what cannot be taken for Jinja.
TemplateWord = Annotated[str, Field(pattern=r"^[\w .,:/+-]{0,100}$")]
TemplateVariables = dict[Annotated[str, Field(max_length=40)], bool | int | float | TemplateWord | None]
TextsInput = str | TokenIds | Annotated[list[str] | list[TokenIds], Field(min_length=1, max_length=MAX_TEXTS)]

# Clients send these for bookkeeping. They have no effect on the result, whatever their values.
_IGNORED_KEYS = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "priority",
    "keep_alive",
    "cache_prompt",
    "id_slot",
    "timings_per_token",
}
# Clients send these values as their defaults, and they ask for what macft does anyway.
_NEUTRAL_VALUES: dict[str, object] = {
    "top_a": 0,
    "min_tokens": 0,
    "mirostat": 0,
    "length_penalty": 1,
    "typical_p": 1,
    "best_of": 1,
    "top_logprobs": False,
    "echo": False,
    "ignore_eos": False,
    "use_beam_search": False,
    "suffix": "",
    "modalities": ["text"],
}
_ANY_OBJECT = {"type": "object"}
# What a client sent is cut short in an error message.
_SHOWN_KEY_CHARACTERS = 100
_SHOWN_PROBLEM_CHARACTERS = 200
_SEED_RANGE = 1 << 64
_MAX_USER_CHARACTERS = 256  # The scheduler compares users in every pass.


class _Schema(BaseModel):
    """A JSON object whose values are not coerced. Unknown keys are kept, so that `Body.parse` can judge them."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)


class Body(_Schema):
    """The body of any POST request."""

    model: str

    @property
    def end_user(self) -> str:
        """Whom the request is made for, if it says. OpenAI's API has two names for that."""
        extra = self.model_extra or {}
        user = extra.get("user") or extra.get("safety_identifier") or ""
        return str(user)[:_MAX_USER_CHARACTERS]

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """Parses a request's bytes, and raises an `ApiError` that names the first key at fault."""
        try:
            body = cls.model_validate_json(content)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            key = str(problem["loc"][0]) if problem["loc"] else None
            description = problem["msg"][:_SHOWN_PROBLEM_CHARACTERS]
            raise ApiError(400, f"{key or 'The body'}: {description}.", param=key) from None
        for key, value in (body.model_extra or {}).items():
            _check_has_no_effect(key, value)
        return body


def _check_has_no_effect(key: str, value: object) -> None:
    """Refuses a key that macft does not support, unless this value of it asks for nothing."""
    if key in _IGNORED_KEYS or value in (None, [], {}) or value == _NEUTRAL_VALUES.get(key):
        return
    shown_key = key[:_SHOWN_KEY_CHARACTERS]
    raise ApiError(400, f"{shown_key} is not supported. Leave it out.", "unsupported_parameter", shown_key)


class StreamOptions(_Schema):
    """The options of a streamed response."""

    include_usage: bool | None = None


class NamedSchema(_Schema):
    """The `json_schema` of a response format. Its schema is enforced whether or not it is `strict`."""

    content: Annotated[JsonObject, Field(alias="schema")]


class ResponseFormat(_Schema):
    """What an answer must be."""

    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: NamedSchema | None = None
    content: Annotated[JsonObject | None, Field(alias="schema")] = None
    """llama.cpp's clients give a schema here."""

    def checked_schema(self) -> str | None:
        schema = self.json_schema.content if self.json_schema else self.content
        is_empty = not self.model_fields_set and not self.model_extra
        if is_empty or self.type == "text":
            return None
        if self.type is None:
            raise ApiError(400, "response_format needs its type.", param="response_format")
        if schema is None and self.type == "json_schema":
            raise ApiError(400, "response_format needs its json_schema.schema.", param="response_format")
        try:
            return read_schema(_ANY_OBJECT if schema is None else schema)
        except MacftError as error:
            raise ApiError(400, str(error), param="response_format") from None


class GenerationBody(Body):
    """The sampling settings that both generating routes take."""

    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: NonNegativeInt | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    repeat_penalty: RepetitionPenalty | None = None
    """llama.cpp's and Ollama's name for the same."""
    logit_bias: (
        Annotated[LogitBias, Field(max_length=MAX_BIASED_TOKENS)] | Annotated[list[None], Field(max_length=0)] | None
    ) = None
    response_format: ResponseFormat | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_COMPLETIONS)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def top_log_probs(self) -> int | None:
        """How many likeliest tokens to report beside each token, or None if no log-probabilities are wanted."""
        raise NotImplementedError

    def samplings(self) -> list[Sampling]:
        """Returns the settings of each of a prompt's `n` completions, which differ only in their seeds."""
        schema = self.response_format.checked_schema() if self.response_format else None
        try:
            return [self._sampling(index, schema) for index in range(self.n or 1)]
        except MacftError as error:  # The fields above have checked every other value.
            raise ApiError(400, str(error), param="stop") from None

    def _sampling(self, index: int, schema: str | None) -> Sampling:
        stop_strings = self.stop
        if isinstance(stop_strings, str):
            stop_strings = [stop_strings]
        seed = self.seed
        if seed is not None:
            seed = (seed + index) % _SEED_RANGE  # OpenAI's API allows a negative seed.
        logit_bias = self.logit_bias if isinstance(self.logit_bias, dict) else {}
        return Sampling(
            max_tokens=self.max_completion_tokens or self.max_tokens or DEFAULT_MAX_TOKENS,
            temperature=self.temperature or 0.0,
            seed=seed,
            top_p=1.0 if self.top_p is None else self.top_p,
            top_k=self.top_k or 0,
            stop=tuple(stop_strings or ()),
            schema=schema,
            min_p=self.min_p or 0.0,
            repetition_penalty=self.repetition_penalty or self.repeat_penalty or 1.0,
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            logit_bias=tuple((int(token), bias) for token, bias in logit_bias.items()),
            top_log_probs=self.top_log_probs,
        )


class Function(_Schema):
    """A tool's function. Its description and parameters go to the chat template as they are."""

    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]


class Tool(_Schema):
    """A tool that the model may call."""

    type: Literal["function"] = "function"
    function: Function


class ChatBody(GenerationBody):
    """The body for /v1/chat/completions."""

    messages: Annotated[list[JsonObject], Field(min_length=1)]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | Annotated[int, Field(ge=0, le=1)] | None = None
    top_logprobs: TopLogprobs | Literal[False] | None = None
    chat_template_kwargs: Annotated[TemplateVariables, Field(max_length=16)] | None = None
    enable_thinking: bool | None = None
    reasoning_effort: TemplateWord | None = None

    @property
    def requires_call(self) -> bool:
        return self.tool_choice not in ("auto", "none", None)

    @property
    def top_log_probs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        return (self.top_logprobs or 0) if self.logprobs else None


class CompletionBody(GenerationBody):
    """The body for /v1/completions."""

    prompt: str | TokenIds | Annotated[list[str] | list[TokenIds], Field(min_length=1)]
    logprobs: TopLogprobs | bool | None = None

    @property
    def top_log_probs(self) -> int | None:
        if isinstance(self.logprobs, bool):
            return 0 if self.logprobs else None
        return self.logprobs


class Pair(BaseModel):
    """Two texts to judge together, as transformers' pipeline takes them."""

    model_config = ConfigDict(strict=True, extra="forbid")

    text: str
    text_pair: str


class ImageInput(BaseModel):
    """One image or several to judge, as data URLs, with any text."""

    model_config = ConfigDict(strict=True, extra="forbid")

    image: str | Annotated[list[str], Field(min_length=1)]
    text: str = ""

    @property
    def images(self) -> list[str]:
        return [self.image] if isinstance(self.image, str) else self.image


class ClassifyBody(Body):
    """The body for /v1/classify. A pair of texts is a list of two, or a `Pair`."""

    input: (
        TextsInput
        | Pair
        | ImageInput
        | Annotated[
            list[tuple[str, str]] | list[Pair] | list[ImageInput | str], Field(min_length=1, max_length=MAX_TEXTS)
        ]
    )
    min_confidence: Annotated[float, Field(ge=0, le=1)] | None = None


class Document(_Schema):
    """A text to rerank. Its other keys, such as an id, are the client's own."""

    text: str


class RerankBody(Body):
    """The body for /v1/rerank, as Cohere's and Jina's APIs have it."""

    query: str
    documents: Annotated[list[str | Document], Field(max_length=MAX_TEXTS, min_length=1)]
    top_n: PositiveInt | None = None
    return_documents: bool | None = None

    @property
    def texts(self) -> list[str]:
        return [document if isinstance(document, str) else document.text for document in self.documents]


class EmbeddingsBody(Body):
    """The body for /v1/embeddings."""

    input: TextsInput
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None
    """One of an embedding model's prompts, as in Hugging Face's Text Embeddings Inference."""


TextsBody = ClassifyBody | RerankBody | EmbeddingsBody


def as_batch(value: str | list[int] | list[str] | list[list[int]]) -> list[str | list[int]]:
    """Returns a `prompt` or an `input` as a list. It may be one item or several, each a text or a list of token ids."""
    if isinstance(value, str):
        return [value]
    token_ids = [item for item in value if isinstance(item, int)]
    if token_ids:
        return [token_ids]
    return [item for item in value if not isinstance(item, int)]
