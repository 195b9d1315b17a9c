"""Counts the kernels that MLX would launch on Metal, from the graphs that its CPU build evaluates.

`mx.compile` fuses the same operations on both devices. Only `mx.fast` differs: each call is one kernel on Metal and
many operations on a CPU. `fast_calls_as_kernels` closes that gap.
"""

import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import mlx.core as mx
from mlx.utils import tree_flatten

VIEWS = {
    "AsStrided",
    "Broadcast",
    "Copy",
    "CustomTransforms",
    "Depends",
    "ExpandDims",
    "Flatten",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "StopGradient",
    "Transpose",
    "Unflatten",
}
"""The primitives of MLX's graph that launch no kernel."""
FAST_CALL = "CumSum"
"""The primitive that stands for a call of `mx.fast`."""
_METHODS_THAT_READ_VALUES = ("item", "tolist", "__float__", "__int__", "__bool__")


@dataclass
class Counts:
    """What some code asked of the device."""

    waits: int = 0
    """The calls of `eval`, and the readings of a value, that had to wait for an array."""
    by_primitive: Counter[str] = field(default_factory=Counter)
    """The evaluated primitives, other than views. A fused kernel's name starts with `Compiled`."""
    concatenated: int = 0
    """The inputs of all concatenations."""

    @property
    def kernels(self) -> int:
        return self.by_primitive.total()

    @property
    def launches(self) -> int:
        """The kernels, with a concatenation counted as Metal runs it: one copy for each input."""
        return self.kernels - self.by_primitive["Concatenate"] + self.concatenated


@contextmanager
def before_each_evaluation(observe: Callable[[list[mx.array], bool], None]) -> Iterator[None]:
    """Calls `observe` with the arrays that are about to be evaluated, and with whether the host waits for them."""

    def observed(function: Callable[..., object], waits: bool) -> Callable[..., object]:
        def observed_function(*arguments: object) -> object:
            observe([array for _, array in tree_flatten(arguments) if isinstance(array, mx.array)], waits)
            return function(*arguments)

        return observed_function

    with ExitStack() as stack:
        stack.enter_context(patch.object(mx, "eval", observed(mx.eval, waits=True)))
        stack.enter_context(patch.object(mx, "async_eval", observed(mx.async_eval, waits=False)))
        for name in _METHODS_THAT_READ_VALUES:
            stack.enter_context(patch.object(mx.array, name, observed(getattr(mx.array, name), waits=True)))
        yield


@contextmanager
def counting() -> Iterator[Counts]:
    """Counts the waits and the kernels within the `with`."""
    counts = Counts()
    evaluated: dict[int, mx.array] = {}  # It holds the arrays, so that their ids are not reused.

    def count(arrays: list[mx.array], waits: bool) -> None:
        graph = io.StringIO()
        mx.export_to_dot(graph, *arrays)
        edges_into = Counter(re.findall(r"-> (\d+)", graph.getvalue()))
        for node, primitive in re.findall(r'(\d+) \[label ="(\w+)', graph.getvalue()):
            if primitive not in VIEWS:
                counts.by_primitive[primitive] += 1
            if primitive == "Concatenate":
                counts.concatenated += edges_into[node]
        if waits:
            if any(id(array) not in evaluated for array in arrays):
                counts.waits += 1
            evaluated.update({id(array): array for array in arrays})

    with before_each_evaluation(count):
        yield counts


@contextmanager
def fast_calls_as_kernels() -> Iterator[None]:
    """Makes each call of `mx.fast`, and its backward pass, one primitive that reads the same arrays.

    That primitive only copies its first input. So this is for counting, and the model's outputs mean nothing. Enter it
    before anything is compiled. It also has macft take attention's half-precision forward kernels, as on Metal.
    """

    def norm(x: mx.array, *_args: object, **_options: object) -> mx.array:
        return _one_kernel(x, backward_reads_inputs=True)

    def rope(x: mx.array, *_args: object, **_options: object) -> mx.array:
        return _one_kernel(x, backward_reads_inputs=False)

    def attention(q: mx.array, k: mx.array, v: mx.array, mask: object = None, **_options: object) -> mx.array:
        if isinstance(mask, mx.array):
            q = mx.depends(q, mask)
        return _one_kernel(q, k, v, backward_reads_inputs=True, backward_reads_output=True)

    stand_ins = {"rms_norm": norm, "layer_norm": norm, "rope": rope, "scaled_dot_product_attention": attention}
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch.object(mx.fast, name, stand_in))
        stack.enter_context(patch("macft.backends.mlx.kernels.sdpa._is_on_metal", lambda: True))
        yield


def _one_kernel(*inputs: mx.array, backward_reads_inputs: bool, backward_reads_output: bool = False) -> mx.array:
    """Returns a copy of the first input, made by one primitive that cannot be fused. So is its gradient."""

    def copy_after(first: mx.array, *others: mx.array) -> mx.array:
        if others:
            first = mx.depends(first, list(others))
        return mx.cumsum(first[..., None], axis=-1).squeeze(-1)  # A sum of one value.

    def gradient(primals: mx.array | tuple[mx.array, ...], grad: mx.array, output: mx.array) -> list[mx.array]:
        if isinstance(primals, mx.array):
            primals = (primals,)
        read = list(primals) if backward_reads_inputs else []
        if backward_reads_output:
            read.append(output)
        first_grad = copy_after(grad, *read)
        return [first_grad] + [mx.depends(primal, first_grad) for primal in primals[1:]]

    kernel = mx.custom_function(copy_after)
    kernel.vjp(gradient)
    return kernel(*inputs)
