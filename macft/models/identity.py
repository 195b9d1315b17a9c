"""Whether a model is the base that an adapter was trained on, wherever its files lie now."""

from dataclasses import replace
from typing import Any

from macft.errors import MacftError, listing
from macft.models.architecture import Architecture, architecture_from
from macft.models.base import BaseModel
from macft.models.configs import meaning
from macft.models.weights.store import Weights
from macft.notices import notice

BaseRecord = dict[str, Any]
"""The base's `config` and the `checksum` of its weights."""

_PACKING_KEYS = ("quantization", "quantization_config")
_LABEL_KEYS = ("id2label", "label2id")


def base_record(weights: Weights) -> BaseRecord:
    # The config itself is kept, and not a checksum of it: a config that is merely saved again changes its spelling.
    config = {
        key: value
        for key, value in weights.architecture.stored.items()
        if key not in _LABEL_KEYS and not (isinstance(value, str) and {"/", "\\"} & set(value))  # No local path.
    }
    return {"checksum": weights.checksum, "config": config}


def base_change(record: BaseRecord, weights: Weights) -> str | None:
    weights_change = "its weights have changed" if weights.checksum != record["checksum"] else None
    return _config_change(record, weights.architecture) or weights_change


def _config_change(record: BaseRecord, architecture: Architecture) -> str | None:
    """Says how the config differs, if that bears on the model's outputs."""
    before, now = record["config"], architecture.stored
    try:
        if is_same_model(architecture_from(before), architecture):
            return None
    except MacftError:
        pass
    keys = sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))
    return f"its config has changed ({listing([key for key in keys if key not in _LABEL_KEYS], 4)})"


def as_recorded(model: BaseModel, record: BaseRecord) -> BaseModel:
    """Checks the config now, and the weights when they are first used."""
    if change := _config_change(record, model.architecture):
        _complain(model, change)

    def check(weights: Weights) -> None:
        if any(record["config"].get(key) != model.architecture.stored.get(key) for key in _PACKING_KEYS):
            notice(f"{model.name} is quantized otherwise than the adapter's base, so their weights cannot be compared.")
        elif weights.checksum != record["checksum"]:
            _complain(model, "its weights have changed")

    return replace(model, check=check)


def as_fingerprinted(model: BaseModel, run: dict[str, Any]) -> BaseModel:
    """The same for a run from before checksums. It does not say whether its base was stored quantized."""
    may_be_a_copy = bool(model.architecture.stored_bits) or run.get("settings", {}).get("quantize") != "none"

    def check(weights: Weights) -> None:
        if run.get("fingerprints", {}).get("model", weights.fingerprint) != weights.fingerprint:
            _complain(model, "its weights have changed", refuses=not may_be_a_copy)

    return model if "base" in run else replace(model, check=check)


def _complain(model: BaseModel, change: str, *, refuses: bool = True) -> None:
    message = f"{model.name} is not the base that the adapter was trained on: {change}."
    if refuses:
        raise MacftError(f"{message} Name the right one with --base MODEL.")
    notice(message)


def is_same_model(first: Architecture, second: Architecture) -> bool:
    """Whether two configs give the same outputs from the same weights."""
    return _meaning(first) == _meaning(second)


def _meaning(architecture: Architecture) -> list[Any]:
    # Some ropes are scaled by the context. Tying shows in the weights' checksum.
    ropes = [
        architecture.rope(index) for index in range(architecture.num_layers if architecture.family.verified else 0)
    ]
    magnitudes = [rope.magnitude for rope in ropes if rope]
    settings = meaning(architecture.config)
    if settings.get("num_local_experts") == 0 and "shared_intermediate_size" in settings:
        settings["intermediate_size"] = None  # It sizes the experts, and mlx-lm takes it for the shared MLP's.
    return [architecture.config.model_type, settings, magnitudes, architecture.first_position]
