"""The devices that MLX offers here, and its memory limits."""

import time

import mlx.core as mx

from macft.backends import host_memory
from macft.backends.protocol import Device

# Python, the tokenizer and the window server also draw on the working set.
_METAL_HEADROOM = 384 << 20


def probe(name: str) -> Device | str:
    if name == "cpu":
        return Device("mlx", "cpu", "float32", host_memory.available() + mx.get_active_memory(), "the CPU")
    if not mx.metal.is_available():
        return "MLX finds no Metal device"
    about = mx.device_info(mx.gpu)
    budget = int(about["max_recommended_working_set_size"]) - _METAL_HEADROOM
    return Device("mlx", "gpu", "bfloat16", budget, str(about.get("device_name", "Apple's GPU")))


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
        # This limit refuses nothing, but past it MLX waits for queued work before it queues more.
        self._before = [
            (mx.set_memory_limit, mx.set_memory_limit(device.budget)),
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
