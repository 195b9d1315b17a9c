"""Reading a vision tower's and a projector's weights."""

import json
import math
from collections.abc import Iterator

import numpy as np

from macft.checksums import checksum
from macft.errors import MacftError
from macft.models.configs import plain_json
from macft.models.weights.quantization import Quantized, as_float32
from macft.models.weights.store import Weights


def check_tower(weights: Weights) -> None:
    """Raises unless the checkpoint has every tensor of the tower and the projector, in the config's shape."""
    tensors = weights.spec.tower_shapes.tensors
    if not any(name in weights for name in tensors):
        raise MacftError(
            f"{weights.name} has only the text part of its model, as mlx-lm's conversions do, so it cannot read "
            "images. Use the original model, or one that mlx-vlm converted."
        )
    for name, shape in tensors.items():
        # Some writers give a scalar one axis.
        is_scalar = not shape and name in weights and math.prod(weights.stored[name].shape) == 1
        if not is_scalar:
            weights.require_shape(name, shape)


def read_tower(weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each tensor by its name, as floats. A tower is small beside its text model, and is never kept packed."""
    check_tower(weights)
    for name, shape in weights.spec.tower_shapes.tensors.items():
        values = weights.weight(name)
        if isinstance(values, Quantized):
            values = as_float32(values)
        yield name, values.reshape(shape)


def tower_checksum(weights: Weights) -> str:
    """Returns a checksum of all that a frozen tower's output depends on: its values and its config."""
    vision = weights.spec.vision
    assert vision
    settings = plain_json(vision.config.to_dict())
    for key in ("_name_or_path", "transformers_version", "dtype"):
        settings.pop(key, None)
    parts = [json.dumps([vision.kind, vision.merge_size, settings], sort_keys=True, default=str)]
    for _, values in read_tower(weights):
        parts.append(values.dtype.name)
        parts.append(checksum(np.ascontiguousarray(values).view(np.uint8).data))
    return checksum("".join(parts).encode())
