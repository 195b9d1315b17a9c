"""NumPy's types by name, with the floats that ml_dtypes adds. That takes up to half a second to import."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def numpy_dtype(name: str) -> np.dtype:
    """Returns a type such as `float32` or `bfloat16`. It imports ml_dtypes only for a type that NumPy lacks."""
    if name.startswith(("bfloat", "float8_", "float4_")):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


def is_bfloat16(array: np.ndarray) -> bool:
    return array.dtype.type.__name__ == "bfloat16"


class ByTypeName(Mapping[str, T]):
    """A table whose values are each made from the name of a type, when they are first used."""

    def __init__(self, make_value: Callable[[str], T], type_names: Mapping[str, str]) -> None:
        self._make_value = cache(make_value)
        self._type_names = type_names

    def __getitem__(self, key: str) -> T:
        return self._make_value(self._type_names[key])

    def __contains__(self, key: object) -> bool:
        return key in self._type_names

    def __iter__(self) -> Iterator[str]:
        return iter(self._type_names)

    def __len__(self) -> int:
        return len(self._type_names)
