"""A checkpoint's weights under macft's names, from its files' headers."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from macft.errors import MacftError
from macft.models.families.family import Family
from macft.models.weights.mlx_layout import MlxLayout
from macft.models.weights.packed_formats import StoredWeight, find_weights
from macft.models.weights.published_layout import PublishedLayout, from_published
from macft.models.weights.tensor_files import StoredTensor

_DERIVED_BUFFERS = ("rotary_emb.inv_freq", "position_ids", "token_type_ids")
_BODY = re.compile(
    r"(layers|h|embed_tokens|wte|wpe|norm|final_layernorm|final_norm|ln_f|embeddings|encoder|pooler)\.|transformer\.layer\."
)
_BLOCKS = re.compile(r"(.*?\.(?:layers|h|blocks|layer))\.\d+\.")


@dataclass(frozen=True)
class WeightHeaders:
    weights: dict[str, StoredWeight]
    layout: PublishedLayout
    is_mlx: bool


def whole_names(tensors: dict[str, StoredTensor], root: str) -> dict[str, str]:
    """Each stored name, by the one that it has in a model that was saved with a head, and not long ago."""
    is_bare = not any(name.startswith(f"{root}.") for name in tensors)
    names = {}
    for stored in tensors:
        name = stored.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        if not name.endswith(_DERIVED_BUFFERS):
            names[f"{root}.{name}" if is_bare and _BODY.match(name) else name] = stored
    return names


def read_checkpoint(
    tensors: dict[str, StoredTensor], stored: dict[str, Any], family: Family, mlx: MlxLayout
) -> WeightHeaders:
    found = find_weights({name: tensors[old] for name, old in whole_names(tensors, mlx.root).items()}, stored)
    if stored.get("quantization") or any(tensor.framework == "mlx" for tensor in tensors.values()):
        return WeightHeaders(mlx.from_mlx(found), PublishedLayout(family), is_mlx=True)
    return WeightHeaders(*from_published(found, family), is_mlx=False)


def blocks_prefix(names: list[str]) -> str:
    counts = Counter(found[1] for name in names if (found := _BLOCKS.match(name)))
    if not counts:
        raise MacftError("macft finds no list of blocks among this model's weights.")
    return counts.most_common(1)[0][0]
