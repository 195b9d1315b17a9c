"""Making one of a library's functions call one of macft's, without changing the library."""

from collections.abc import Mapping
from types import FunctionType


def with_globals(function: FunctionType, replacements: Mapping[str, object]) -> FunctionType:
    """Returns a copy of the function, in which these global names have other values."""
    copy = FunctionType(
        function.__code__,
        {**function.__globals__, **replacements},
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
