"""Telling whether a model is the base that an adapter was trained on, wherever its files now lie."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from macft.errors import MacftError, listing
from macft.json_types import JsonObject
from macft.models.base import BaseModel
from macft.models.configs import QUANTIZATION_KEYS, significant_settings
from macft.models.spec import ModelSpec, spec_from_config
from macft.models.weights.store import Weights
from macft.notices import notice

BaseRecord = JsonObject
"""What a run or an adapter stores of its base: its `config`, and the `checksum` of its weights."""

_LABEL_KEYS = ("id2label", "label2id")
_MAX_KEYS_LISTED = 4
_WEIGHTS_CHANGED = "its weights have changed"


def base_record(weights: Weights) -> BaseRecord:
    """Describes a base, so that it can be told from any other later."""
    # The config itself is kept, and not a checksum of it: a config that is merely saved again changes its spelling.
    config = {}
    for key, value in weights.spec.config_json.items():
        may_be_a_local_path = isinstance(value, str) and ("/" in value or "\\" in value)
        if key not in _LABEL_KEYS and not may_be_a_local_path:
            config[key] = value
    return {"checksum": weights.checksum, "config": config}


def base_change(record: BaseRecord, weights: Weights) -> str | None:
    """Says how these weights or their config differ from the recorded base, or returns None if they do not."""
    config_change = _config_change(record, weights.spec)
    if config_change:
        return config_change
    if weights.checksum != record["checksum"]:
        return _WEIGHTS_CHANGED
    return None


def as_recorded(model: BaseModel, record: BaseRecord) -> BaseModel:
    """Refuses a model whose config is not the recorded one. The model that is returned checks its weights on use."""
    config_change = _config_change(record, model.spec)
    if config_change:
        raise wrong_base_error(model.name, config_change)
    return replace(model, check_weights=partial(_check_checksum, record))


def base_mismatch(model_name: str, change: str) -> str:
    """Returns the sentence that says that a model is not an adapter's base."""
    return f"{model_name} is not the base that the adapter was trained on: {change}."


def wrong_base_error(model_name: str, change: str) -> MacftError:
    return MacftError(f"{base_mismatch(model_name, change)} Name the right one with --base MODEL.")


def is_same_model(first: ModelSpec, second: ModelSpec) -> bool:
    """Tells whether two configs give the same outputs from the same weights."""
    return _computation(first) == _computation(second)


def _check_checksum(record: BaseRecord, weights: Weights) -> None:
    if any(record["config"].get(key) != weights.spec.config_json.get(key) for key in QUANTIZATION_KEYS):
        notice(f"{weights.name} is quantized otherwise than the adapter's base, so their weights cannot be compared.")
    elif weights.checksum != record["checksum"]:
        raise wrong_base_error(weights.name, _WEIGHTS_CHANGED)


def _config_change(record: BaseRecord, spec: ModelSpec) -> str | None:
    """Says how the config differs from the recorded one, if that bears on the model's outputs."""
    recorded = record["config"]
    try:
        if is_same_model(spec_from_config(recorded), spec):
            return None
    except MacftError:
        pass  # A config that macft refuses is not the one that it has just opened.
    keys = (recorded.keys() | spec.config_json.keys()) - set(_LABEL_KEYS)
    changed_keys = [key for key in sorted(keys) if recorded.get(key) != spec.config_json.get(key)]
    return f"its config has changed ({listing(changed_keys, _MAX_KEYS_LISTED)})"


class _Computation(NamedTuple):
    """All that a config says about a model's outputs. Tying is left out, since the weights' checksum covers it."""

    model_type: str
    settings: JsonObject
    rope_magnitudes: list[float]
    """Some ropes are scaled by the context length, which is not among the settings."""
    first_position: int


def _computation(spec: ModelSpec) -> _Computation:
    rope_magnitudes = []
    if spec.family.verified:
        ropes = [spec.rope(index) for index in range(spec.num_hidden_layers)]
        rope_magnitudes = [rope.magnitude for rope in ropes if rope]
    settings = significant_settings(spec.config)
    if settings.get("num_local_experts") == 0 and "shared_intermediate_size" in settings:
        settings["intermediate_size"] = None  # It sizes the experts, and mlx-lm takes it for the shared MLP's.
    return _Computation(spec.config.model_type, settings, rope_magnitudes, spec.first_position)


def as_fingerprinted(model: BaseModel, run_record: JsonObject) -> BaseModel:
    """Does what `as_recorded` does, for an older run that stored only a fingerprint of its base's weights."""
    if "base" in run_record:
        return model
    # Such a run does not say whether its base was stored quantized, so a mismatch may be only another copy of it.
    was_quantized = run_record.get("settings", {}).get("quantize") != "none"
    may_be_a_copy = bool(model.spec.stored_bits) or was_quantized
    fingerprints = run_record.get("fingerprints", {})

    def check_fingerprint(weights: Weights) -> None:
        if "model" not in fingerprints or fingerprints["model"] == weights.fingerprint:
            return
        if not may_be_a_copy:
            raise wrong_base_error(weights.name, _WEIGHTS_CHANGED)
        notice(base_mismatch(weights.name, _WEIGHTS_CHANGED))

    return replace(model, check_weights=check_fingerprint)
