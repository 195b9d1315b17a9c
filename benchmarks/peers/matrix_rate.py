"""Prints a device's sustained floating-point operations a second, on large square matrices."""

import sys
import time
from collections.abc import Callable


def product(backend: str, device: str, dtype: str) -> tuple[int, Callable[[], object]]:
    """The matrices' size, and a function that multiplies them ten times and waits."""
    size = 1024 if device == "cpu" else 8192 if device.startswith("cuda") else 4096
    if backend == "mlx":
        import mlx.core as mx

        mx.set_default_device(getattr(mx, device))
        first, second = mx.random.normal((2, size, size)).astype(getattr(mx, dtype))
        return size, lambda: mx.eval([first @ second.T for _ in range(10)])
    import torch

    from macft.backends.torch.kernels.matmul import multiply

    left, right = torch.randn((2, size, size), dtype=getattr(torch, dtype), device=device)
    return size, lambda: [multiply(left, right) for _ in range(10)][-1][0, 0].item()


if __name__ == "__main__":
    side, run = product(*sys.argv[1:])
    run()
    started, rounds = time.perf_counter(), 0
    while time.perf_counter() - started < 2:
        run()
        rounds += 1
    print(rounds * 20 * side**3 / (time.perf_counter() - started))
