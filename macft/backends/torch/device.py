"""The devices that torch offers here, and each one's way of counting memory."""

import math
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from macft.backends import host_memory
from macft.backends.devices import METAL_RESERVED_BYTES, Device, UnusableDevice
from macft.backends.runtime_config import RuntimeConfig
from macft.backends.torch.threads import sharing_cores
from macft.errors import first_line
from macft.files import readable

# Kernels and library handles are loaded on first use, outside the allocator. So are NCCL's buffers.
_CUDA_HEADROOM = 256 << 20
_NCCL_HEADROOM = 512 << 20
_MIN_CUDA_BUDGET = 256 << 20
# The share of the budget at which torch's cache of MPS memory is emptied.
_MPS_CACHE_EMPTIED_AT = 0.8
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory", "CUBLAS_STATUS_ALLOC_FAILED")
_CUDA_TARGET = re.compile(r"(?P<kind>sm|compute)_(?P<major>\d+)(?P<minor>\d)(?P<suffix>[af]?)")


def probe(name: str) -> Device | str:
    """Returns the device `cpu`, `mps`, `cuda` or `cuda:N`, or the reason why it cannot be used."""
    if name == "cpu":
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        budget = host_memory.resident() + host_memory.available() // local_ranks
        return Device("torch", "cpu", "float32", budget, "the CPU")
    if name == "mps":
        return _probe_mps()
    return _why_no_cuda() or _probe_cuda(name)


def _probe_cuda(name: str) -> Device | str:
    """Takes the card that the name or torchrun gives, or else the first that works."""
    card_count = torch.cuda.device_count()
    indices = list(range(card_count))
    wanted = name.partition(":")[2] or os.environ.get("LOCAL_RANK")
    if wanted:
        if int(wanted) >= card_count:
            return f"there is no cuda:{wanted}, among {card_count} CUDA devices"
        indices = [int(wanted)]
    reasons: list[str] = []
    for index in indices:
        card = _probe_card(index)
        if isinstance(card, Device):
            return replace(card, skipped_cards=tuple(reasons))
        reasons.append(card)
    return UnusableDevice("; ".join(reasons))


def _why_no_cuda() -> str | None:
    """Returns None if CUDA works. If NVIDIA's driver is there and torch cannot use it, the user must be told."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    if caught:  # Such as for a driver that is too old. torch warns only the first time that it is asked.
        cause = str(caught[0].message).removeprefix("CUDA initialization: ").partition(". ")[0]
        return UnusableDevice(f"torch, which was built for CUDA {torch.version.cuda}, cannot start it ({cause[:150]})")
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not shutil.which("nvidia-smi"):
        return "torch finds no CUDA device" if torch.version.cuda else "this torch was built without CUDA"
    if torch.version.cuda:
        return UnusableDevice(
            f"torch finds no CUDA device: NVIDIA's driver may be too old for CUDA {torch.version.cuda}"
        )
    return UnusableDevice("this torch was built without CUDA")


def _probe_mps() -> Device | str:
    if not torch.backends.mps.is_available():
        return "torch finds no MPS device"
    try:
        square = torch.ones((512, 512), device="mps")
        (square @ square).sum().item()
    except RuntimeError as error:  # As in a virtual machine.
        return UnusableDevice(f"torch finds an MPS device, but cannot use it ({first_line(error)[:100]})")
    dtype = "bfloat16" if torch.backends.mps.is_macos_or_newer(14, 0) else "float16"
    return Device("torch", "mps", dtype, torch.mps.recommended_max_memory() - METAL_RESERVED_BYTES, "Apple's GPU")


def _probe_card(index: int) -> Device | str:
    major, minor = torch.cuda.get_device_capability(index)
    card_name = torch.cuda.get_device_name(index)
    built_for = torch.cuda.get_arch_list()
    if not _has_kernels((major, minor), built_for):
        return (
            f"this torch has no kernels for cuda:{index} ({card_name}, sm_{major}{minor}), "
            f"only for {', '.join(built_for)}"
        )
    try:
        free = torch.cuda.mem_get_info(index)[0] + torch.cuda.memory_reserved(index)
    except RuntimeError as error:  # Even asking needs a context on the card.
        state = "is full" if is_out_of_memory(error) else "cannot be used"
        return f"cuda:{index} ({card_name}) {state}: {first_line(error)[:100]}"

    budget = free - _CUDA_HEADROOM
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        budget -= _NCCL_HEADROOM
    if budget < _MIN_CUDA_BUDGET:
        return f"cuda:{index} ({card_name}) is full: other programs leave it {readable(free)}"
    if major < 8:  # A card before Ampere claims bfloat16, which it only emulates.
        return Device("torch", f"cuda:{index}", "float16", budget, card_name)
    has_flash_attention = torch.backends.cuda.is_flash_attention_available()
    return Device("torch", f"cuda:{index}", "bfloat16", budget, card_name, has_flash_attention)


def _has_kernels(capability: tuple[int, int], built_for: list[str]) -> bool:
    """Tells whether a card of this compute capability can run a torch built for targets such as `sm_86`."""
    matches = [_CUDA_TARGET.fullmatch(name) for name in built_for]
    targets = [match for match in matches if match]
    if not targets:  # A ROCm build names its targets otherwise.
        return True
    for target in targets:
        version = (int(target["major"]), int(target["minor"]))
        if target["suffix"] == "a":  # For that one architecture.
            runs = capability == version
        elif target["kind"] == "compute" and not target["suffix"]:  # PTX, which any later card compiles.
            runs = capability >= version
        else:  # Compiled kernels run on later cards of the same major version.
            runs = capability >= version and capability[0] == version[0]
        if runs:
            return True
    return False


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        text in str(error) for text in _OUT_OF_MEMORY_MESSAGES
    )


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Runs the block on this device, in true float32 and with no gradient, whatever the calling program has set."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        elif device.type == "cpu":
            stack.enter_context(sharing_cores())
        matmul_settings = getattr(torch.backends, "cuda" if device.type == "cuda" else "mkldnn").matmul
        if matmul_settings.fp32_precision in ("tf32", "bf16"):
            stack.callback(setattr, matmul_settings, "fp32_precision", matmul_settings.fp32_precision)
            matmul_settings.fp32_precision = "ieee"
        yield


def release_freed(device: torch.device) -> None:
    """Gives freed memory back to the system."""
    if device.type == "cpu":
        host_memory.trim()
    else:
        getattr(torch, device.type).empty_cache()


class MemoryTracker:
    """Measures a model's peak memory, and holds it to its budget.

    The measure is the allocator's reserved memory on CUDA, the driver's on MPS, and the resident size on a CPU.
    """

    def __init__(self, device: torch.device, budget: int) -> None:
        self._device = device
        self._budget = budget
        self._resident = host_memory.ResidentPeak()
        self._mps_peak = 0
        self._malloc_trim_above: int | None = None
        self._reuses_heap = False
        if device.type == "cuda":
            self._fraction_before = torch.cuda.get_per_process_memory_fraction(device)
            # With a cap, the allocator frees its cache and then refuses, where it would otherwise just grow.
            fraction = budget / torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(fraction, self._fraction_before), device)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)

    def configure(self, runtime: RuntimeConfig) -> None:
        self._malloc_trim_above = runtime.malloc_trim_above
        self._reuse_freed(runtime.reuses_heap)
        self.release()

    def sample(self) -> None:
        """Notes the present size. Only CUDA's allocator keeps a peak by itself."""
        if self._device.type == "cpu":
            if self._resident.sample() > (self._malloc_trim_above or math.inf):
                host_memory.trim()
        elif self._device.type == "mps":
            self._mps_peak = max(self._mps_peak, self._mps_in_use())

    def take_peak(self) -> int:
        """Returns the peak since the last call."""
        if self._device.type == "cuda":
            peak = torch.cuda.max_memory_reserved(self._device)
            torch.cuda.reset_peak_memory_stats(self._device)
            return peak
        if self._device.type == "cpu":
            return self._resident.take()
        peak = max(self._mps_peak, self._mps_in_use())
        self._mps_peak = 0
        return peak

    def release(self) -> None:
        release_freed(self._device)

    def close(self) -> None:
        self._reuse_freed(False)
        self.release()
        if self._device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(self._fraction_before, self._device)

    def _reuse_freed(self, wanted: bool) -> None:
        if wanted != self._reuses_heap:
            host_memory.reuse_freed(wanted)
            self._reuses_heap = wanted

    def _mps_in_use(self) -> int:
        """The driver counts torch's cache too, which would grow until it passed the budget."""
        if torch.mps.driver_allocated_memory() > _MPS_CACHE_EMPTIED_AT * self._budget:
            torch.mps.empty_cache()
        return torch.mps.driver_allocated_memory()
