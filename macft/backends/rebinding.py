"""Making one of a library's functions call one of macft's, without changing the library."""

from collections.abc import Callable, Mapping
from functools import update_wrapper
from types import CellType, FunctionType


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


def with_wrapped(wrapper: FunctionType, replacement: Callable) -> FunctionType:
    """Returns a copy of a decorator's wrapper, which calls `replacement` in the place of the function that it wraps."""
    wrapped = vars(wrapper)["__wrapped__"]
    cells = [CellType(replacement) if cell.cell_contents is wrapped else cell for cell in wrapper.__closure__ or ()]
    copy = FunctionType(wrapper.__code__, wrapper.__globals__, wrapper.__name__, wrapper.__defaults__, tuple(cells))
    copy.__kwdefaults__ = wrapper.__kwdefaults__
    update_wrapper(copy, replacement)
    return copy
