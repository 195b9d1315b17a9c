"""Moving NumPy arrays to the device."""

import numpy as np
import torch

from macft.models.weights.tensor_files import FLOATS

_ALIGNMENT = 256


def from_host(array: np.ndarray) -> torch.Tensor:
    array = np.require(array, requirements=["C", "W"])
    if array.dtype == FLOATS["bfloat16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.view(np.int32) if array.dtype == np.uint32 else array)


def upload(array: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """On CUDA it does not wait for the work that is queued."""
    tensor = from_host(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True).to(dtype)
    return tensor.to(dtype).to(device)


def upload_together(tensors: dict[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    """On CUDA, as one allocation: its allocator would round each matrix up, by a tenth of a 4-bit model in all."""
    if device.type != "cuda":
        return {name: tensor.to(device) for name, tensor in tensors.items()}
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors.values()]
    pieces = torch.empty(sum(sizes), dtype=torch.uint8, device=device).split(sizes)
    return {
        name: piece[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor).detach()
        for (name, tensor), piece in zip(tensors.items(), pieces)
    }
