"""A cache of compiled functions."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

import mlx.core as mx

Result = TypeVar("Result")

MAX_COMPILED = 192
"""Each compiled shape holds buffers, and Metal limits how many there may be."""


class CompileCache:
    """Compiles a function once for each shape of its inputs, and forgets the least recently used."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._functions: OrderedDict[Hashable, Callable] = OrderedDict()

    def __len__(self) -> int:
        return len(self._functions)

    def get(self, shape: Hashable, function: Callable[..., Result], *constants: Hashable) -> Callable[..., Result]:
        """Returns `function` with its first arguments fixed at `constants`, compiled if that is enabled.

        `shape` stands for the shapes of the remaining arguments, which are arrays or trees of them.
        """
        if not self.enabled:
            return partial(function, *constants)
        key = (shape, function, constants)
        if key not in self._functions:
            self._functions[key] = mx.compile(lambda *arrays: function(*constants, *arrays))
            if len(self._functions) > MAX_COMPILED:
                self._functions.popitem(last=False)
        self._functions.move_to_end(key)
        return self._functions[key]
