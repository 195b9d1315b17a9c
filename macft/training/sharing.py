"""Giving the first rank's values to the others. Only it reads the run folder, so the machines need no common disk."""

import json
from typing import Any

import numpy as np

from macft.backends.groups import Group
from macft.models.adapter import Tensors


def from_first(group: Group, value: Any) -> Any:
    """For anything that JSON can hold. It also makes the other ranks wait for the first."""
    text = json.dumps(value).encode() if group.rank == 0 else b""
    codes = np.zeros(int(group.sum(np.array([len(text)], np.int32))[0]), np.int32)
    codes[: len(text)] = np.frombuffer(text, np.uint8)
    return json.loads(group.sum(codes).astype(np.uint8).tobytes())


def tensors_from_first(group: Group, tensors: Tensors) -> Tensors:
    """The other ranks give tensors of the same shapes."""
    return {
        name: group.sum(np.zeros(value.shape, np.float32) if group.rank else np.asarray(value))
        for name, value in tensors.items()
    }
