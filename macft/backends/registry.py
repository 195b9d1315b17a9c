"""The backends that macft has, and the order in which their devices are tried."""

from macft.backends.backend import Backend
from macft.backends.devices import Device
from macft.backends.mlx.backend import MlxBackend
from macft.backends.torch.backend import TorchBackend

MLX = MlxBackend()
TORCH = TorchBackend()
BACKENDS: dict[str, Backend] = {MLX.name: MLX, TORCH.name: TORCH}

DEVICE_PREFERENCE: tuple[tuple[Backend, str], ...] = (
    (MLX, "gpu"),
    (TORCH, "cuda"),
    (TORCH, "mps"),
    (TORCH, "cpu"),
    (MLX, "cpu"),
)


def backend_of(device: Device) -> Backend:
    return BACKENDS[device.backend]


def any_backend_installed() -> bool:
    return any(backend.is_installed() for backend in BACKENDS.values())
