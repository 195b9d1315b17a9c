"""`ModelOutput`: what a task needs from the model, and the names that the libraries have for each choice."""

from enum import StrEnum
from typing import NamedTuple

from macft.models.auto_classes import AutoClass


class LibraryNames(NamedTuple):
    """What the libraries call a model with one kind of output."""

    peft_task_type: str
    auto_class: AutoClass | None
    """The mapping in which transformers looks its class up. A model with no head keeps the class that it has."""
    auto_model: str
    """The transformers class that loads it."""
    pipeline_tag: str
    """The name of its task on the Hub, and in transformers' `pipeline`."""


class ModelOutput(StrEnum):
    """What lies on top of the last hidden states. The values are stored in macft.json."""

    LOG_PROBS = "log_probs"
    """The LM head's log-probability of a target token, at each loss position."""
    SEQUENCE_LOGITS = "sequence_logits"
    """A trained head's logits for the pooled state of each sequence."""
    TOKEN_LOGITS = "token_logits"
    """A trained head's logits at each loss position."""
    POOLED_STATE = "pooled_state"
    """The pooled state of each sequence itself, as an embedding."""

    @property
    def has_lm_head(self) -> bool:
        return self is ModelOutput.LOG_PROBS

    @property
    def has_classifier_head(self) -> bool:
        """Whether a head with one output for each label is trained, and saved with the adapter."""
        return self in (ModelOutput.SEQUENCE_LOGITS, ModelOutput.TOKEN_LOGITS)

    @property
    def is_pooled(self) -> bool:
        """Whether a sequence has one output, and not one for each of its tokens."""
        return self in (ModelOutput.SEQUENCE_LOGITS, ModelOutput.POOLED_STATE)

    @property
    def names(self) -> LibraryNames:
        return _LIBRARY_NAMES[self]


_LIBRARY_NAMES = {
    ModelOutput.LOG_PROBS: LibraryNames("CAUSAL_LM", "CAUSAL_LM", "AutoModelForCausalLM", "text-generation"),
    ModelOutput.SEQUENCE_LOGITS: LibraryNames(
        "SEQ_CLS", "SEQUENCE_CLASSIFICATION", "AutoModelForSequenceClassification", "text-classification"
    ),
    ModelOutput.TOKEN_LOGITS: LibraryNames(
        "TOKEN_CLS", "TOKEN_CLASSIFICATION", "AutoModelForTokenClassification", "token-classification"
    ),
    ModelOutput.POOLED_STATE: LibraryNames("FEATURE_EXTRACTION", None, "AutoModel", "feature-extraction"),
}
