"""Running Triton's kernels in its interpreter, and compiling them for cards that are not here."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction


def give_the_interpreter_bfloat16(set_attribute):
    """The interpreter holds bfloat16 as integers: it casts by cutting bits off, and its `dot` multiplies the integers.

    This has it round to nearest even and multiply the values, as a card does.
    """
    builder = interpreter.InterpreterBuilder
    cast = builder.cast_impl
    dot = builder.create_dot

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle(handle.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)

    def rounding_cast(self, source, dtype):
        source = widened(source)
        if dtype.scalar != tl.bfloat16:
            return cast(self, source, dtype)
        return interpreter.TensorHandle(source.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)

    set_attribute(builder, "cast_impl", rounding_cast)
    set_attribute(builder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest))


@contextmanager
def compiling_for(capability):
    """Compiles each kernel that is launched, with the launch's own arguments, and collects them. None is run."""
    compiled = []
    card = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps compiled kernels apart by device.
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compiler(kernel, grid):
        return lambda *args, **options: compiled.append(kernel.warmup(*args, grid=grid, **options))

    with patch.object(triton.runtime.driver, "_active", card), patch.object(JITFunction, "__getitem__", compiler):
        yield compiled
