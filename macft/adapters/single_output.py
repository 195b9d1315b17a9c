"""Tells what another tool's head with one output is for, and what sentence-transformers' `CrossEncoder` makes of it."""

from collections.abc import Sequence
from pathlib import Path

from macft.errors import MacftError
from macft.files import read_json
from macft.json_types import JsonObject

_SETTINGS_FILE = "config_sentence_transformers.json"
_SECTION = "sentence_transformers"
_KEY_BEFORE_VERSION_4 = "sbert_ce_default_activation_function"
_SIGMOID = "torch.nn.modules.activation.Sigmoid"
_IDENTITY = "torch.nn.modules.linear.Identity"


def cross_encoder_config(applies_sigmoid: bool) -> JsonObject:
    """Returns the entries of config.json that tell every version of `CrossEncoder` what to apply to the logits."""
    activation = _SIGMOID if applies_sigmoid else _IDENTITY
    return {_SECTION: {"activation_fn": activation}, _KEY_BEFORE_VERSION_4: activation}


def cross_encoder_activation(config: JsonObject, folders: Sequence[Path]) -> str | None:
    """Returns the activation that a `CrossEncoder` was saved with, or None if none saved this model.

    `config` is the model's config.json. Of the `folders`, an adapter's comes before its base's.
    """
    for folder in folders:
        if (folder / _SETTINGS_FILE).is_file():
            settings = read_json(folder / _SETTINGS_FILE)
            if settings.get("model_type") == "CrossEncoder":
                _refuse_other_framing(folder, settings)
                return str(settings.get("activation_fn") or _SIGMOID)
    section = config.get(_SECTION)
    if isinstance(section, dict) and section.get("activation_fn"):
        return str(section["activation_fn"])
    return config.get(_KEY_BEFORE_VERSION_4)


def is_sigmoid(activation: str | None) -> bool:
    """Tells the two usual activations apart, and refuses any other. A single output with none gets a sigmoid."""
    name = (activation or _SIGMOID).rpartition(".")[2]
    if name not in ("Sigmoid", "Identity"):
        raise MacftError(f"This cross-encoder's scores go through {name[:60]}. macft knows Sigmoid and Identity.")
    return name == "Sigmoid"


def _refuse_other_framing(folder: Path, settings: JsonObject) -> None:
    if settings.get("default_prompt_name") or (folder / "chat_template.jinja").is_file():
        raise MacftError(
            f"sentence-transformers puts the pairs of {folder} into a prompt or a chat template, which macft does "
            "not, so its scores would differ. It can still be the model of a run with task=rerank."
        )
