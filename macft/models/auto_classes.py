"""The names of transformers' model classes, which can be looked up where torch is not installed."""

from importlib import import_module
from typing import Literal

AutoClass = Literal["CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION"]


def model_class_name(model_type: str, auto_class: AutoClass) -> str | None:
    """Returns the name of the class that one of transformers' auto classes loads for this type, if there is one."""
    # Asked for the module itself, as in `from transformers.models.auto import modeling_auto`, transformers gives a
    # placeholder where there is no torch.
    module = import_module("transformers.models.auto.modeling_auto")
    class_names: dict[str, str] = getattr(module, f"MODEL_FOR_{auto_class}_MAPPING_NAMES")
    return class_names.get(model_type)
