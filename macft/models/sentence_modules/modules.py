"""`SentenceModules`: a text's prompt and length limit, the pooling, and the layers that follow it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from macft.errors import MacftError, listing, suggestion

POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""Each pooling mode with its key in the older file layout, in the order in which that joins their vectors."""
ACTIVATION_CLASSES = {
    "Identity": "torch.nn.modules.linear.Identity",
    **{name: f"torch.nn.modules.activation.{name}" for name in ("Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")},
}
"""The activations that a dense layer may have, each with its full name."""

QUERY = "query"
DOCUMENT = "document"
_OTHER_DOCUMENT_PROMPTS = ("passage", "corpus")


@dataclass(frozen=True, eq=False)
class Dense:
    """The frozen layer `activation(x @ weight.T + bias)`."""

    weight: np.ndarray
    """float32 (outputs, inputs)"""
    bias: np.ndarray | None
    activation: str
    """A key of `ACTIVATION_CLASSES`."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Dense):
            return False
        return all(map(np.array_equal, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class Normalize:
    """Scales each vector to a length of 1."""


@dataclass(frozen=True)
class SentenceModules:
    """How a model's last hidden states become one vector for each text, as a `SentenceTransformer` does it."""

    hidden_size: int
    pooling: tuple[str, ...]
    """Keys of `POOLING_FLAGS`. Their vectors are joined in this order."""
    max_length: int
    """The most tokens of a text, with its prompt and the special tokens."""
    layers: tuple[Dense | Normalize, ...] = ()
    pools_prompt: bool = True
    prompts: Mapping[str, str] = field(default_factory=dict)
    """What may be put before a text, by name."""
    default_prompt_name: str | None = None
    uses_chat_template: bool = False
    """Whether a text is a user's message in the tokenizer's chat template, after the prompt as a system message."""
    lowers_case: bool = False
    similarity: str = "cosine"
    truncate_dim: int | None = None
    """If set, only this many of a vector's first numbers are kept."""

    @property
    def dimensions(self) -> int:
        """The length of a text's vector."""
        size = len(self.pooling) * self.hidden_size
        for layer in self.layers:
            if isinstance(layer, Dense):
                size = len(layer.weight)
        return min(size, self.truncate_dim or size)

    def prompt(self, name: str | None = None) -> str:
        """Returns the prompt of this name, or else the default one. Every model answers to `query` and `document`."""
        default = self.prompts.get(self.default_prompt_name or "", "")
        if name is None:
            return default
        documents = [self.prompts.get(key, "") for key in (DOCUMENT, *_OTHER_DOCUMENT_PROMPTS)]
        for_search = {QUERY: self.prompts.get(QUERY, ""), DOCUMENT: next(filter(None, documents), "")}
        if not any(for_search.values()):
            for_search = dict.fromkeys(for_search, default)
        prompts = {**self.prompts, **for_search}
        if name not in prompts:
            raise MacftError(
                f"This model has no prompt named {name[:40]}. It has {listing(prompts)}.{suggestion(name, prompts)}"
            )
        return prompts[name]

    @property
    def needs_prompt_name(self) -> bool:
        """Whether it has prompts for search, and a text gets none unless one is named."""
        return not self.prompt() and bool(self.prompt(QUERY) or self.prompt(DOCUMENT))

    def with_search_prompts(self, query: str, document: str) -> "SentenceModules":
        """Returns the modules with these prompts, under the names that `encode_query` and `encode_document` use."""
        prompts = {**self.prompts, QUERY: query, DOCUMENT: document}
        if document != self.prompt(DOCUMENT):
            prompts |= {name: document for name in _OTHER_DOCUMENT_PROMPTS if name in prompts}
        modules = replace(self, prompts=prompts)
        if modules.prompt(QUERY) != query:  # Both are empty, and the default prompt would take their place.
            return replace(modules, default_prompt_name=None)
        return modules
