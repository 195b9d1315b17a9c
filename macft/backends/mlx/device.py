"""The devices that MLX offers here, and its memory limits."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import mlx.core as mx

from macft.backends import host_memory
from macft.backends.devices import METAL_RESERVED_BYTES, Device, FastPath
from macft.errors import MacftError

# Queued work may pass MLX's limit by a little before MLX waits for it.
_SHARE_FOR_QUEUED_WORK = 0.1
_MAX_BYTES_FOR_QUEUED_WORK = 1 << 30
_OUT_OF_MEMORY_MESSAGES = ("malloc]", "Insufficient Memory", "OutOfMemory", "Resource limit", "bad_alloc")
# Metal's error, in its two spellings, when macOS ends GPU work that keeps the display waiting.
_WATCHDOG_MESSAGES = ("Impacting Interactivity", "ImpactingInteractivity")


def probe(name: str) -> Device | str:
    """Returns the device `cpu` or `gpu`, or the reason why it cannot be used."""
    if name == "cpu":
        budget = host_memory.available() + mx.get_active_memory()
        cpu = Device("mlx", "cpu", "float32", budget, "the CPU")
        if sys.platform == "darwin":
            # For a CPU, MLX compiles with g++, which a Mac has only with working Command Line Tools.
            return cpu.without(FastPath.COMPILED_BLOCK).without(FastPath.FUSED_OPTIMIZER)
        return cpu
    if not mx.metal.is_available():
        return "MLX finds no Metal device"
    device_info = mx.device_info(mx.gpu)
    budget = int(device_info["max_recommended_working_set_size"]) - METAL_RESERVED_BYTES
    return Device("mlx", "gpu", "bfloat16", budget, str(device_info.get("device_name", "Apple's GPU")))


@contextmanager
def on_device(device: Device) -> Iterator[None]:
    """Selects this device and turns TF32 off within the `with`, whatever the calling program has set."""
    with ExitStack() as stack:
        stack.enter_context(mx.stream(getattr(mx, device.name)))
        stack.enter_context(mx.config.scoped_update(MLX_ENABLE_TF32=0))  # An M5 would keep only 10 bits of precision.
        # mlx-lm and mlx.nn compile their activations, so it is not enough that macft compiles nothing itself.
        if device.name == "cpu" and not device.uses(FastPath.COMPILED_BLOCK) and _is_compiling():
            mx.disable_compile()
            stack.callback(mx.enable_compile)
        yield


@contextmanager
def running_on(device: Device, size_setting: str) -> Iterator[None]:
    """Does what `on_device` does, and explains it if macOS stops the work. `size_setting` would make that shorter."""
    try:
        with on_device(device):
            yield
    except RuntimeError as error:
        if not any(message in str(error) for message in _WATCHDOG_MESSAGES):
            raise
        raise MacftError(
            "macOS stopped the GPU's work because it kept the display waiting. Let the display sleep, or lower "
            f"{size_setting}. The same command resumes from the last checkpoint."
        ) from error


def _is_compiling() -> bool:
    """Tells whether `mx.compile` is on. MLX has no way to ask, but a compiled function is traced only once."""
    traces = []

    @mx.compile
    def traced(x: mx.array) -> mx.array:
        traces.append(x)
        return x

    traced(traced(mx.array(0)))
    return len(traces) == 1


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY_MESSAGES)


def cpu_matmul_flops() -> float:
    """Measures the CPU's float32 matmul, in floating-point operations a second."""
    size = 512
    seconds = []
    with mx.stream(mx.cpu):
        square = mx.ones((size, size))
        for _ in range(4):
            start = time.perf_counter()
            mx.eval(square @ square)
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


class MemoryLimits:
    """Sets MLX's process-wide memory limits for one model. `close` restores the former ones."""

    def __init__(self, device: Device) -> None:
        # MLX's memory limit refuses nothing. On reaching it, MLX waits for queued work, so it lies below the budget.
        margin = min(int(_SHARE_FOR_QUEUED_WORK * device.budget), _MAX_BYTES_FOR_QUEUED_WORK)
        self._former_memory_limit = mx.set_memory_limit(device.budget - margin)
        self._former_cache_limit = mx.set_cache_limit(0)
        self._former_wired_limit: int | None = None
        if device.name == "gpu":
            recommended = int(mx.device_info(mx.gpu)["max_recommended_working_set_size"])
            self._former_wired_limit = mx.set_wired_limit(min(device.budget, recommended))

    def close(self) -> None:
        mx.synchronize()
        mx.clear_cache()
        mx.set_memory_limit(self._former_memory_limit)
        mx.set_cache_limit(self._former_cache_limit)
        if self._former_wired_limit is not None:
            mx.set_wired_limit(self._former_wired_limit)
