"""Having one of a library's functions call another of ours, with no change to the library itself."""

from types import FunctionType
from typing import Any


def with_globals(function: Any, replaced: dict[str, Any]) -> FunctionType:
    copy = FunctionType(
        function.__code__,
        function.__globals__ | replaced,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
