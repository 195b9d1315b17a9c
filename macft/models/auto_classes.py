"""The names of transformers' model classes, by model type. They can be had where torch is not installed."""

from importlib import import_module
from typing import Literal

Head = Literal["CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQUENCE_CLASSIFICATION"]


def model_class_name(model_type: str, head: Head) -> str | None:
    """The class that transformers' auto class for this head loads, if there is one."""
    # Asked for the module itself, as in `from transformers.models.auto import modeling_auto`, transformers gives a
    # placeholder where there is no torch.
    module = import_module("transformers.models.auto.modeling_auto")
    name: str | None = getattr(module, f"MODEL_FOR_{head}_MAPPING_NAMES").get(model_type)
    return name
