"""The backends and devices that this machine can test."""

import pytest

from macft.backends.choice import PREFERENCE, probe
from macft.backends.devices import Device

AVAILABLE = [(backend, name) for backend, name in PREFERENCE if isinstance(probe(backend, name), Device)]
MACHINES = {
    f"{backend}-{name}": {"backend": backend, "device": name, "dtype": "float32"} for backend, name in AVAILABLE
}
TORCH = {"backend": "torch", "device": "cpu", "dtype": "float32"}
MLX = {"backend": "mlx", "device": "cpu", "dtype": "float32"}
METAL = {"backend": "mlx", "device": "gpu"}
"""For use with the fixture `simulated_mac`."""

needs_mlx = pytest.mark.skipif(("mlx", "cpu") not in AVAILABLE, reason="MLX is not installed")
needs_cuda = pytest.mark.skipif(("torch", "cuda") not in AVAILABLE, reason="there is no CUDA device")
