"""The devices that torch offers here, and each one's way of counting memory."""

import math
import os

import torch

from macft.backends import host_memory
from macft.backends.protocol import Device

# Kernels and library handles are loaded on first use, outside the allocator.
_CUDA_HEADROOM = 256 << 20


def probe(name: str) -> Device | str:
    if name == "cpu":
        room = host_memory.available() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        return Device("torch", "cpu", "float32", room + host_memory.resident(), "the CPU")
    if name == "mps":
        if not torch.backends.mps.is_available():
            return "torch finds no MPS device"
        dtype = "bfloat16" if torch.backends.mps.is_macos_or_newer(14, 0) else "float16"
        return Device("torch", "mps", dtype, torch.mps.recommended_max_memory(), "Apple's GPU")
    if not torch.cuda.is_available():
        return "torch finds no CUDA device" if torch.version.cuda else "this torch was built without CUDA"
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        return f"there is no cuda:{index}, among {torch.cuda.device_count()} CUDA devices"
    # By capability: an older card claims bfloat16, which it only emulates.
    is_ampere = torch.cuda.get_device_capability(index) >= (8, 0)
    has_flash = is_ampere and torch.backends.cuda.is_flash_attention_available() and _flash_works(index)
    budget = torch.cuda.mem_get_info(index)[0] + torch.cuda.memory_reserved(index) - _CUDA_HEADROOM
    dtype = "bfloat16" if is_ampere else "float16"
    return Device("torch", f"cuda:{index}", dtype, budget, torch.cuda.get_device_name(index), has_flash)


def _flash_works(index: int) -> bool:
    from macft.backends.torch import flash

    with torch.cuda.device(index):
        return flash.works(torch.device("cuda", index))


class Memory:
    """Reserved memory on CUDA, the driver's on MPS, and the process's resident size on a CPU."""

    def __init__(self, device: torch.device, budget: int) -> None:
        self._device = device
        self._resident, self._driver = host_memory.ResidentPeak(), 0
        self.trim_above: int | None = None
        if device.type == "cuda":
            self._fraction_before = torch.cuda.get_per_process_memory_fraction(device)
            # With a cap, the allocator frees its cache and then refuses, where it would otherwise just grow.
            fraction = budget / torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(fraction, self._fraction_before), device)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)

    def sample(self) -> None:
        if self._device.type == "cpu":
            if self._resident.sample() > (self.trim_above or math.inf):
                host_memory.trim()
        elif self._device.type == "mps":
            self._driver = max(self._driver, torch.mps.driver_allocated_memory())

    def take_peak(self) -> int:
        if self._device.type == "cuda":
            peak = torch.cuda.max_memory_reserved(self._device)
            torch.cuda.reset_peak_memory_stats(self._device)
            return peak
        if self._device.type == "cpu":
            return self._resident.take()
        peak, self._driver = max(self._driver, torch.mps.driver_allocated_memory()), 0
        return peak

    def release(self) -> None:
        if self._device.type == "cpu":
            host_memory.trim()
        else:
            getattr(torch, self._device.type).empty_cache()

    def close(self) -> None:
        self.release()
        if self._device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(self._fraction_before, self._device)
