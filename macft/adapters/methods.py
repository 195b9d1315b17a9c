"""Trained tensors that start from the base's values: DoRA's magnitudes, whole blocks, and tokens' rows."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from macft.adapters.adapter import MAGNITUDE, ROWS, Adapter, B, Unread, chosen_layers
from macft.errors import MacftError
from macft.models.architecture import Architecture
from macft.models.base import BaseModel
from macft.models.embedding_changes import LM_HEAD
from macft.models.weights.quantization import as_float32
from macft.models.weights.store import Weights
from macft.recipe import Lora

# transformers holds these as buffers, and does not train them.
_NOT_PARAMETERS = ("e_score_correction_bias", "expert_bias", "layer_scalar")


def whole_blocks(model: BaseModel, lora: Lora) -> Adapter:
    """They are read only when they are used, so that the host keeps no copy of the model."""
    architecture = model.architecture

    def read(name: str) -> np.ndarray:
        return as_float32(model.weights().weight(name))

    if not architecture.family.verified:
        raise MacftError(
            f"method=full takes only verified families, and {architecture.model_type} is not one. Use lora."
        )
    if architecture.stored_bits:
        raise MacftError(
            "method=full needs unquantized weights. Use the original model, or export this one to hf first."
        )
    blocks = [architecture.blocks[index] for index in chosen_layers(architecture, lora)]
    shapes = {
        f"{b.prefix}.{name}": w.shape
        for b in blocks
        for name, w in b.weights.items()
        if not name.endswith(_NOT_PARAMETERS)
    }
    tensors: dict[str, Any] = {name: Unread(shape, partial(read, name)) for name, shape in shapes.items()}
    return Adapter(tensors, whole=frozenset(tensors))


def with_magnitudes(adapter: Adapter, weights: Weights | None) -> Adapter:
    """DoRA that changes nothing yet. With no weights, only their sizes are right."""
    lacking = {module for module in adapter.scales if f"{module}.{MAGNITUDE}" not in adapter.tensors}
    if weights is None:
        added = {module: np.zeros(len(adapter.tensors[f"{module}.{B}"]), np.float32) for module in lacking}
    else:
        blocks = [
            b for b in enumerate(weights.architecture.blocks) if any(m.startswith(f"{b[1].prefix}.") for m in lacking)
        ]
        stored = (
            (f"{block.prefix}.{name}", weight) for index, block in blocks for name, weight in weights.block(index)
        )
        added = {
            module: np.linalg.norm(as_float32(weight) + adapter.update(module), axis=1)
            for name, weight in stored
            if (module := name.removesuffix(".weight")) in lacking
        }
    return replace(
        adapter, tensors=adapter.tensors | {f"{module}.{MAGNITUDE}": own for module, own in sorted(added.items())}
    )


def with_token_rows(adapter: Adapter, model: BaseModel, has_lm_head: bool, weights: Weights | None) -> Adapter:
    """A new token starts as the mean of the pieces that its text had. With no weights, only the sizes are right."""
    architecture, pieces = (weights or model).architecture, model.trained_tokens
    if not pieces:
        return adapter
    _check_rows_can_be_trained(architecture)

    def rows(module: str) -> np.ndarray:
        if weights is None:
            return np.zeros((len(pieces), architecture.hidden_size), np.float32)
        return np.stack(
            [as_float32(weights.weight(f"{module}.weight", np.array(own))).mean(axis=0) for own in pieces.values()]
        )

    modules = [architecture.embedding, *[LM_HEAD] * (has_lm_head and not architecture.tied)]
    return replace(adapter, tensors=adapter.tensors | {f"{m}.{ROWS}": rows(m) for m in modules}, tokens=tuple(pieces))


def _check_rows_can_be_trained(architecture: Architecture) -> None:
    if not architecture.family.verified:
        raise MacftError(f"new_tokens takes only verified families, and {architecture.model_type} is not one.")
    if architecture.per_layer_width:
        raise MacftError("new_tokens cannot be used with this model, whose blocks each have a further row for a token.")
