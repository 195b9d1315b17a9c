"""Prints a device's sustained floating-point operations a second, on large square matrices.

python -m benchmarks.peers.matrix_rate BACKEND DEVICE DTYPE
"""

import sys
import time
from collections.abc import Callable

_MATMULS_PER_ROUND = 10
_SECONDS = 2

Round = Callable[[], object]
"""Multiplies two matrices several times, and waits for the device to finish."""


def _matrix_size(device: str) -> int:
    if device == "cpu":
        return 1024
    if device.startswith("cuda"):
        return 8192
    return 4096


def _mlx_round(size: int, device: str, dtype: str) -> Round:
    import mlx.core as mx

    mx.set_default_device(getattr(mx, device))
    left, right = mx.random.normal((2, size, size)).astype(getattr(mx, dtype))
    return lambda: mx.eval([left @ right.T for _ in range(_MATMULS_PER_ROUND)])


def _torch_round(size: int, device: str, dtype: str) -> Round:
    import torch

    from macft.backends.torch.kernels.matmul import multiply

    left, right = torch.randn((2, size, size), dtype=getattr(torch, dtype), device=device)

    def run_round() -> float:
        products = [multiply(left, right) for _ in range(_MATMULS_PER_ROUND)]
        return products[-1][0, 0].item()

    return run_round


def matrix_rate(backend: str, device: str, dtype: str) -> float:
    size = _matrix_size(device)
    make_round = _mlx_round if backend == "mlx" else _torch_round
    run_round = make_round(size, device, dtype)
    run_round()  # The first round warms up.

    rounds = 0
    started = time.perf_counter()
    while time.perf_counter() - started < _SECONDS:
        run_round()
        rounds += 1
    seconds = time.perf_counter() - started
    operations_per_matmul = 2 * size**3
    return rounds * _MATMULS_PER_ROUND * operations_per_matmul / seconds


if __name__ == "__main__":
    print(matrix_rate(*sys.argv[1:]))
