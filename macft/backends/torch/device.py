"""The devices that torch offers here, and each one's way of counting memory."""

import math
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

import torch

from macft.backends import host_memory
from macft.backends.devices import METAL_HEADROOM, Device, PassedOver
from macft.backends.model_runner import RuntimeConfig
from macft.errors import first_line
from macft.files import readable

# Kernels and library handles are loaded on first use, outside the allocator. So are NCCL's buffers.
_CUDA_HEADROOM, _NCCL_HEADROOM = 256 << 20, 512 << 20
_LEAST_CUDA_BUDGET = 256 << 20
_MPS_CACHE_EMPTIED_AT = 0.8
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "CUBLAS_STATUS_ALLOC_FAILED")


def probe(name: str) -> Device | str:
    if name == "cpu":
        room = host_memory.available() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        return Device("torch", "cpu", "float32", room + host_memory.resident(), "the CPU")
    if name == "mps":
        return _probe_mps()
    if reason := _why_no_cuda():
        return reason
    named = name.partition(":")[2] or os.environ.get("LOCAL_RANK")
    if named and int(named) >= torch.cuda.device_count():
        return f"there is no cuda:{named}, among {torch.cuda.device_count()} CUDA devices"
    reasons: list[str] = []
    for index in [int(named)] if named else range(torch.cuda.device_count()):
        if isinstance(found := _probe_card(index), Device):
            return replace(found, passed_over=tuple(reasons))
        reasons.append(found)
    return PassedOver("; ".join(reasons))


def _why_no_cuda() -> str | None:
    """None if there is CUDA. If NVIDIA's driver is there and torch cannot use it, the user must be told."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    if caught:  # Such as for a driver that is too old. torch warns only the first time that it is asked.
        cause = str(caught[0].message).removeprefix("CUDA initialization: ").partition(". ")[0]
        return PassedOver(f"torch, which was built for CUDA {torch.version.cuda}, cannot start it ({cause[:150]})")
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not shutil.which("nvidia-smi"):
        return "torch finds no CUDA device" if torch.version.cuda else "this torch was built without CUDA"
    if torch.version.cuda:
        return PassedOver(f"torch finds no CUDA device: NVIDIA's driver may be too old for CUDA {torch.version.cuda}")
    return PassedOver("this torch was built without CUDA")


def _probe_mps() -> Device | str:
    if not torch.backends.mps.is_available():
        return "torch finds no MPS device"
    try:
        square = torch.ones((512, 512), device="mps")
        (square @ square).sum().item()
    except RuntimeError as error:  # As in a virtual machine.
        return PassedOver(f"torch finds an MPS device, but cannot use it ({first_line(error)[:100]})")
    dtype = "bfloat16" if torch.backends.mps.is_macos_or_newer(14, 0) else "float16"
    return Device("torch", "mps", dtype, torch.mps.recommended_max_memory() - METAL_HEADROOM, "Apple's GPU")


def _probe_card(index: int) -> Device | str:
    capability, model = torch.cuda.get_device_capability(index), torch.cuda.get_device_name(index)
    if not _has_kernels(capability, built := torch.cuda.get_arch_list()):
        return (
            f"this torch has no kernels for cuda:{index} ({model}, sm_{capability[0]}{capability[1]}), "
            f"only for {', '.join(built)}"
        )
    try:
        free = torch.cuda.mem_get_info(index)[0] + torch.cuda.memory_reserved(index)
    except RuntimeError as error:  # Even asking needs a context on the card.
        state = "is full" if is_out_of_memory(error) else "cannot be used"
        return f"cuda:{index} ({model}) {state}: {first_line(error)[:100]}"
    budget = free - _CUDA_HEADROOM - (_NCCL_HEADROOM if int(os.environ.get("WORLD_SIZE", "1")) > 1 else 0)
    if budget < _LEAST_CUDA_BUDGET:
        return f"cuda:{index} ({model}) is full: other programs leave it {readable(free)}"
    is_ampere = capability >= (8, 0)  # An older card claims bfloat16, which it only emulates.
    has_flash = is_ampere and torch.backends.cuda.is_flash_attention_available()
    return Device("torch", f"cuda:{index}", "bfloat16" if is_ampere else "float16", budget, model, has_flash)


def _has_kernels(capability: tuple[int, int], built: list[str]) -> bool:
    """Compiled kernels run on later cards of their major version, and PTX on any later card."""
    targets = [found for name in built if (found := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name))]
    for kind, major, minor, suffix in (target.groups() for target in targets):
        version = int(major), int(minor)
        reaches = capability == version if suffix == "a" else capability >= version
        if reaches and (capability[0] == version[0] or (kind == "compute" and not suffix)):
            return True
    return not targets  # A ROCm build names its targets otherwise.


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY)


@contextmanager
def own_state(device: torch.device) -> Iterator[None]:
    """Sets aside, for the block, whichever modes the calling program has turned on."""
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False), current:
        products = getattr(torch.backends, "cuda" if device.type == "cuda" else "mkldnn").matmul
        with ExitStack() as stack:
            if products.fp32_precision in ("tf32", "bf16"):
                stack.callback(setattr, products, "fp32_precision", products.fp32_precision)
                products.fp32_precision = "ieee"
            yield


class Memory:
    """Reserved memory on CUDA, the driver's on MPS, and the process's resident size on a CPU."""

    def __init__(self, device: torch.device, budget: int) -> None:
        self._device, self._budget = device, budget
        self._resident, self._driver = host_memory.ResidentPeak(), 0
        self._trim_above: int | None = None
        self._reuses = False
        if device.type == "cuda":
            self._fraction_before = torch.cuda.get_per_process_memory_fraction(device)
            # With a cap, the allocator frees its cache and then refuses, where it would otherwise just grow.
            fraction = budget / torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(fraction, self._fraction_before), device)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)

    def configure(self, runtime: RuntimeConfig) -> None:
        self._trim_above = runtime.trim_above
        self._reuse_freed(runtime.reuses_heap)
        self.release()

    def sample(self) -> None:
        if self._device.type == "cpu":
            if self._resident.sample() > (self._trim_above or math.inf):
                host_memory.trim()
        elif self._device.type == "mps":
            self._driver = max(self._driver, self._mps_in_use())

    def take_peak(self) -> int:
        if self._device.type == "cuda":
            peak = torch.cuda.max_memory_reserved(self._device)
            torch.cuda.reset_peak_memory_stats(self._device)
            return peak
        if self._device.type == "cpu":
            return self._resident.take()
        peak, self._driver = max(self._driver, self._mps_in_use()), 0
        return peak

    def release(self) -> None:
        if self._device.type == "cpu":
            host_memory.trim()
        else:
            getattr(torch, self._device.type).empty_cache()

    def close(self) -> None:
        self._reuse_freed(False)
        self.release()
        if self._device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(self._fraction_before, self._device)

    def _reuse_freed(self, wanted: bool) -> None:
        if wanted != self._reuses:
            host_memory.reuse_freed(wanted)
            self._reuses = wanted

    def _mps_in_use(self) -> int:
        """The driver counts torch's cache too, which would grow until it tripped the guard."""
        if torch.mps.driver_allocated_memory() > _MPS_CACHE_EMPTIED_AT * self._budget:
            torch.mps.empty_cache()
        return torch.mps.driver_allocated_memory()
