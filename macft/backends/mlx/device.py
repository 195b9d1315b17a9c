"""The devices that MLX offers here, and its memory limits."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import mlx.core as mx

from macft.backends import host_memory
from macft.backends.devices import METAL_HEADROOM, Device, FastPath

# Queued work may pass MLX's limit by a little before MLX waits for it.
_SHARE_FOR_QUEUED_WORK, _MOST_FOR_QUEUED_WORK = 0.1, 1 << 30
_OUT_OF_MEMORY = ("malloc]", "Insufficient Memory", "OutOfMemory", "Resource limit", "bad_alloc")


def probe(name: str) -> Device | str:
    if name == "cpu":
        # For a CPU, MLX compiles with g++, which a Mac has only with working Command Line Tools.
        compiled = frozenset((FastPath.COMPILED_BLOCK, FastPath.FUSED_OPTIMIZER) if sys.platform == "darwin" else ())
        budget = host_memory.available() + mx.get_active_memory()
        return Device("mlx", "cpu", "float32", budget, "the CPU", failed=compiled)
    if not mx.metal.is_available():
        return "MLX finds no Metal device"
    metadata = mx.device_info(mx.gpu)
    budget = int(metadata["max_recommended_working_set_size"]) - METAL_HEADROOM
    return Device("mlx", "gpu", "bfloat16", budget, str(metadata.get("device_name", "Apple's GPU")))


@contextmanager
def on_device(device: Device) -> Iterator[None]:
    """Runs the block on this device, in true float32, whatever the calling program has set."""
    with ExitStack() as stack:
        stack.enter_context(mx.stream(getattr(mx, device.name)))
        stack.enter_context(mx.config.scoped_update(MLX_ENABLE_TF32=0))  # An M5 would keep only 10 bits of precision.
        # mlx-lm and mlx.nn compile their activations, so it is not enough that macft compiles nothing itself.
        if device.name == "cpu" and not device.uses(FastPath.COMPILED_BLOCK) and _is_compiling():
            mx.disable_compile()
            stack.callback(mx.enable_compile)
        yield


def _is_compiling() -> bool:
    """MLX has no way to ask. A compiled function is traced once, however often it is called."""
    traces = []

    @mx.compile
    def traced(x: mx.array) -> mx.array:
        traces.append(x)
        return x

    traced(traced(mx.array(0)))
    return len(traces) == 1


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY)


def cpu_matrix_rate() -> float:
    """Floating-point operations a second, in float32."""
    with mx.stream(mx.cpu):
        square, seconds = mx.ones((512, 512)), []
        for _ in range(4):
            start = time.perf_counter()
            mx.eval(square @ square)
            seconds.append(time.perf_counter() - start)
    return 2 * 512**3 / min(seconds)


class Limits:
    """Holds MLX's process-wide limits for one model, and gives the former ones back."""

    def __init__(self, device: Device) -> None:
        # This limit refuses nothing. Only on reaching it does MLX wait for queued work, so it lies below the budget.
        limit = device.budget - min(int(_SHARE_FOR_QUEUED_WORK * device.budget), _MOST_FOR_QUEUED_WORK)
        self._before = [
            (mx.set_memory_limit, mx.set_memory_limit(limit)),
            (mx.set_cache_limit, mx.set_cache_limit(0)),
        ]
        if device.name == "gpu":
            recommended = int(mx.device_info(mx.gpu)["max_recommended_working_set_size"])
            self._before.append((mx.set_wired_limit, mx.set_wired_limit(min(device.budget, recommended))))

    def close(self) -> None:
        mx.synchronize()
        mx.clear_cache()
        for setter, value in self._before:
            setter(value)
