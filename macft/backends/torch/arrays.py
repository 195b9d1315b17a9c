"""Moving arrays between NumPy and torch."""

import numpy as np
import torch
from torch import Tensor

from macft.backends.decoding.kv_cache import ArrayOps
from macft.models.weights.dtypes import is_bfloat16

ARRAY_OPS = ArrayOps(lambda shape, like: like.new_zeros(shape), torch.cat, lambda _: None)
"""What the host's KV cache needs of torch, which has nothing to evaluate."""

_ALIGNMENT = 256  # In bytes, as CUDA aligns an allocation of its own.


def from_host(array: np.ndarray) -> Tensor:
    """Returns a CPU tensor, which shares the array's memory if that is contiguous and writable."""
    array = np.require(array, requirements=["C", "W"])
    if is_bfloat16(array):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype == np.uint32:  # torch has few operations for it.
        array = array.view(np.int32)
    return torch.from_numpy(array)


def upload(array: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Puts an array on the device. On CUDA it does not wait for the work that is queued."""
    tensor = from_host(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True).to(dtype)
    return tensor.to(dtype).to(device)


def upload_together(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Puts several tensors on the device.

    On CUDA they share one allocation. Its allocator would round each matrix up, by a tenth of a 4-bit model in all.
    """
    if device.type != "cuda":
        return {name: tensor.to(device) for name, tensor in tensors.items()}
    aligned_sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors.values()]
    memory = torch.empty(sum(aligned_sizes), dtype=torch.uint8, device=device)
    uploaded = {}
    for (name, tensor), piece in zip(tensors.items(), memory.split(aligned_sizes)):
        destination = piece[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        uploaded[name] = destination.copy_(tensor).detach()
    return uploaded


def to_host(tensor: Tensor) -> np.ndarray:
    """Returns a tensor in NumPy, as float32."""
    return tensor.detach().float().cpu().numpy()
