"""Trained tensors that start from the base's values: fully tuned blocks, DoRA's magnitudes and tokens' rows."""

from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from macft.adapters.adapter import MAGNITUDE, ROWS, Adapter, B, LazyTensor, Tensors, chosen_layers
from macft.errors import MacftError
from macft.models.base import BaseModel
from macft.models.spec import LM_HEAD, ModelSpec
from macft.models.weights.quantization import as_float32
from macft.models.weights.store import Weights
from macft.recipe import Lora

# transformers holds these as buffers, and does not train them.
_NOT_PARAMETERS = ("e_score_correction_bias", "expert_bias", "layer_scalar")


def full_tuning_adapter(model: BaseModel, lora: Lora) -> Adapter:
    """Returns an adapter that holds every parameter of the blocks in `lora.layers`.

    Its tensors are read only when they are used, so that the host keeps no copy of the model.
    """
    spec = model.spec
    if not spec.family.verified:
        raise MacftError(f"method=full takes only verified families, and {spec.model_type} is not one. Use lora.")
    if lora.vision:
        raise MacftError("method=full trains the text model only. Use lora or dora, or leave lora.vision out.")
    if spec.stored_bits:
        raise MacftError(
            "method=full needs unquantized weights. Use the original model, or export this one to hf first."
        )

    def read(name: str) -> np.ndarray:
        return as_float32(model.weights().weight(name))

    tensors = {}
    for index in chosen_layers(spec, lora):
        block = spec.blocks[index]
        for name_in_block, weight in block.weights.items():
            if not name_in_block.endswith(_NOT_PARAMETERS):
                name = f"{block.prefix}.{name_in_block}"
                tensors[name] = LazyTensor(weight.shape, partial(read, name))
    # A `LazyTensor` has an array's `shape` and `size`, and whatever needs its values calls `np.asarray`.
    return Adapter(cast(Tensors, tensors), fully_trained=frozenset(tensors))


def with_magnitudes(adapter: Adapter, weights: Weights | None) -> Adapter:
    """Gives each module that lacks one a DoRA magnitude that changes nothing yet.

    With no weights, as for a plan, the magnitudes have only the right shapes.
    """
    modules = {module for module in adapter.scales if f"{module}.{MAGNITUDE}" not in adapter.tensors}
    if weights is None:
        magnitudes = {module: np.zeros(len(adapter.tensors[f"{module}.{B}"]), np.float32) for module in modules}
    else:
        magnitudes = _row_norms(adapter, weights, modules)
    tensors = dict(adapter.tensors)
    for module in sorted(magnitudes):
        tensors[f"{module}.{MAGNITUDE}"] = magnitudes[module]
    return replace(adapter, tensors=tensors)


def _row_norms(adapter: Adapter, weights: Weights, modules: set[str]) -> Tensors:
    """Returns the norm of each output's row, as (outputs,), in each module's weight with its LoRA merged in."""
    norms = {}
    for index, block in enumerate(weights.spec.blocks):
        if not any(module.startswith(f"{block.prefix}.") for module in modules):
            continue
        for name, weight in weights.block(index):
            module = f"{block.prefix}.{name}".removesuffix(".weight")
            if module in modules:
                norms[module] = np.linalg.norm(as_float32(weight) + adapter.update(module), axis=1)
    for module in modules & adapter.on_tower(weights.spec).scales.keys():
        norms[module] = np.linalg.norm(as_float32(weights.weight(f"{module}.weight")) + adapter.update(module), axis=1)
    return norms


def with_token_rows(adapter: Adapter, model: BaseModel, has_lm_head: bool, weights: Weights | None) -> Adapter:
    """Adds the rows of the model's trained tokens. A new token starts as the mean of the pieces that its text had.

    With no weights, as for a plan, the rows have only the right shapes.
    """
    pieces_by_token = model.trained_tokens
    if not pieces_by_token:
        return adapter
    spec = model.spec
    _check_rows_can_be_trained(spec)

    is_tied = weights.spec.tie_word_embeddings if weights else spec.config_ties_embeddings
    modules = [spec.embed_tokens]
    if has_lm_head and not is_tied:
        modules.append(LM_HEAD)

    tensors = dict(adapter.tensors)
    for module in modules:
        rows = np.zeros((len(pieces_by_token), spec.hidden_size), np.float32)
        if weights:
            for index, pieces in enumerate(pieces_by_token.values()):
                rows_of_pieces = weights.weight(f"{module}.weight", np.array(pieces))
                rows[index] = as_float32(rows_of_pieces).mean(axis=0)
        tensors[f"{module}.{ROWS}"] = rows
    return replace(adapter, tensors=tensors, tokens=tuple(pieces_by_token))


def _check_rows_can_be_trained(spec: ModelSpec) -> None:
    if not spec.family.verified:
        raise MacftError(f"new_tokens takes only verified families, and {spec.model_type} is not one.")
    if spec.hidden_size_per_layer_input:
        raise MacftError("new_tokens cannot be used with this model, whose blocks each have a further row for a token.")
