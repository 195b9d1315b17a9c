"""The backends and devices that this machine can test."""

from importlib import import_module

import pytest

from macft.backends.devices import Device
from macft.backends.registry import DEVICE_PREFERENCE

AVAILABLE = [(backend.name, name) for backend, name in DEVICE_PREFERENCE if isinstance(backend.probe(name), Device)]
MACHINES = {
    f"{backend}-{name}": {"backend": backend, "device": name, "dtype": "float32"} for backend, name in AVAILABLE
}
TORCH = {"backend": "torch", "device": "cpu", "dtype": "float32"}
MLX = {"backend": "mlx", "device": "cpu", "dtype": "float32"}
METAL = {"backend": "mlx", "device": "gpu"}
"""For use with the fixture `simulated_mac`."""

needs_mlx = pytest.mark.skipif(("mlx", "cpu") not in AVAILABLE, reason="MLX is not installed")
needs_cuda = pytest.mark.skipif(("torch", "cuda") not in AVAILABLE, reason="there is no CUDA device")


def backend_module(backend, name):
    """Imports a module that both backends have, for a test that reaches into either."""
    return import_module(f"macft.backends.{backend}.{name}")
