"""Listing a checkpoint's weights under transformers' names, from the headers of its files alone."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from macft.errors import MacftError
from macft.json_types import JsonObject
from macft.models.families.family import Family
from macft.models.weights.mlx_layout import MlxLayout
from macft.models.weights.packed_formats import StoredWeight, find_weights
from macft.models.weights.published_layout import PublishedLayout, from_published
from macft.models.weights.tensor_files import TensorSource

# Older checkpoints hold these, which the model computes for itself.
_DERIVED_BUFFERS = ("rotary_emb.inv_freq", "position_ids", "token_type_ids")
_PART_OF_THE_ROOT = re.compile(
    r"(layers|h|embed_tokens|wte|wpe|norm|final_layernorm|final_norm|ln_f|embeddings|encoder|pooler)\.|"
    r"transformer\.layer\."
)
_LIST_OF_BLOCKS = re.compile(r"(.*?\.(?:layers|h|blocks|layer))\.\d+\.")


@dataclass(frozen=True)
class WeightHeaders:
    """The names, shapes and places of a checkpoint's weights. No value has been read."""

    weights: dict[str, StoredWeight]
    layout: PublishedLayout
    is_mlx: bool
    """Whether mlx-lm wrote the checkpoint."""


def standard_names(stored_names: Iterable[str], root: str) -> dict[str, str]:
    """Maps the name that each tensor would have in a recent checkpoint with a head to the name that it is stored by."""
    stored_names = list(stored_names)
    # A model that was saved without a head has no root at the start of its names.
    lacks_root = not any(name.startswith(f"{root}.") for name in stored_names)
    names = {}
    for stored_name in stored_names:
        name = stored_name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        if name.endswith(_DERIVED_BUFFERS):
            continue
        if lacks_root and _PART_OF_THE_ROOT.match(name):
            name = f"{root}.{name}"
        names[name] = stored_name
    return names


def read_headers(
    tensors: Mapping[str, TensorSource], config_json: JsonObject, family: Family, mlx_layout: MlxLayout
) -> WeightHeaders:
    """Groups a checkpoint's tensors into weights, and gives those transformers' names and shapes."""
    names = standard_names(tensors, mlx_layout.root)
    weights = find_weights({name: tensors[stored_name] for name, stored_name in names.items()}, config_json)
    if config_json.get("quantization") or any(tensor.framework == "mlx" for tensor in tensors.values()):
        return WeightHeaders(mlx_layout.from_mlx(weights), PublishedLayout(family), is_mlx=True)
    weights, layout = from_published(weights, family)
    return WeightHeaders(weights, layout, is_mlx=False)


def blocks_prefix(names: Iterable[str]) -> str:
    """Returns the name of the list of blocks that holds the most tensors, such as `model.layers`."""
    tensor_counts: Counter[str] = Counter()
    for name in names:
        match = _LIST_OF_BLOCKS.match(name)
        if match:
            tensor_counts[match[1]] += 1
    if not tensor_counts:
        raise MacftError("macft finds no list of blocks among this model's weights.")
    prefix, _ = tensor_counts.most_common(1)[0]
    return prefix
