"""Runs a module with macft held to MKL, as its peers are. On AMD's processors it would take oneDNN, which is faster.

python -m benchmarks.peers.on_mkl MODULE [ARGUMENT ...]
"""

import runpy
import sys

from macft.backends.devices import Device
from macft.backends.host_memory import fewer_collections


def differs_from_peers(device: Device) -> bool:
    """Tells whether macft's matmuls go through another library than its peers' do."""
    if (device.backend, device.name, device.dtype) != ("torch", "cpu", "float32"):
        return False
    from macft.backends.torch.kernels.matmul import mkl_is_slow

    return mkl_is_slow()


if __name__ == "__main__":
    with fewer_collections():  # As macft's own command imports torch.
        from macft.backends.torch.kernels import matmul

    matmul.mkl_is_slow = lambda: False  # type: ignore[assignment]
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
