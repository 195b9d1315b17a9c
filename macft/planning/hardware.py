"""The machines that `macft plan --hardware` can plan for from anywhere."""

import re
from dataclasses import dataclass, replace

from macft.backends.choice import with_settings
from macft.backends.devices import METAL_RESERVED_BYTES, Device
from macft.backends.registry import MLX, TORCH
from macft.errors import MacftError, listing, suggestion
from macft.files import GIB
from macft.recipe import Machine

_CHIP_SIZES = ("", "pro", "max", "ultra")
# Half-precision TFLOP/s for each of those sizes. From the M3 on, each of a chip's cores is counted as an M2's.
_CHIP_TERAFLOPS = {
    "m1": (2.6, 5.2, 10.4, 21),
    "m2": (3.6, 6.8, 13.6, 27.2),
    "m3": (3.6, 6.5, 14.4, 28.8),
}
_LATER_CHIP_TERAFLOPS = (3.6, 7.2, 14.4, 28.8)
_MAC_NAME = re.compile(r"(?P<chip>m[1-9]\d?)-?(?P<size>pro|max|ultra|)-(?P<memory>\d{1,4})-?gi?b")
_CUDA_NAME = re.compile(r"cuda-(?P<memory>\d{1,4}(?:\.\d)?)-?gi?b")


@dataclass(frozen=True)
class Hardware:
    device: Device
    teraflops: float
    disk_rate: float = 2e9
    """Bytes a second."""


def _mac(chip: str, size: str, memory_gib: int, working_set_gib: float | None = None) -> Hardware:
    if working_set_gib is None:
        # macOS lets the GPU have two thirds of a smaller memory, and three quarters of a larger one.
        share = 2 / 3 if memory_gib <= 32 else 3 / 4
        working_set_gib = memory_gib * share
    budget = int(working_set_gib * GIB) - METAL_RESERVED_BYTES
    article = "an" if memory_gib in (8, 18) else "a"
    description = f"{article} {memory_gib} GB {chip.upper()} {size.title()}".strip()
    teraflops = _CHIP_TERAFLOPS.get(chip, _LATER_CHIP_TERAFLOPS)[_CHIP_SIZES.index(size)]
    disk_rate = 5e9 if size else 2.5e9
    return Hardware(Device(MLX.name, "gpu", "bfloat16", budget, description), teraflops, disk_rate)


def _nvidia(usable_gib: float, description: str, teraflops: float, *, is_ampere_or_later: bool = True) -> Hardware:
    dtype = "bfloat16" if is_ampere_or_later else "float16"
    device = Device(TORCH.name, "cuda", dtype, int(usable_gib * GIB), description, is_ampere_or_later)
    return Hardware(device, teraflops)


HARDWARE = {
    "m1-8gb": _mac("m1", "", 8, 5.3),
    "m2-16gb": _mac("m2", "", 16, 10.6),
    "m2-max-32gb": _mac("m2", "max", 32, 21.3),
    "m3-max-64gb": _mac("m3", "max", 64, 47),
    "t4": _nvidia(14.5, "a T4", 65, is_ampere_or_later=False),
    "rtx-3060": _nvidia(11, "a 12 GB RTX 3060", 25),
    "rtx-3090": _nvidia(23, "an RTX 3090", 71),
    "rtx-4090": _nvidia(23, "an RTX 4090", 165),
    "a100-40gb": _nvidia(38.5, "a 40 GB A100", 312),
    "h100": _nvidia(78, "an H100", 989),
}


def named_hardware(name: str, machine: Machine) -> Hardware:
    """Returns the machine of this name, with `machine.dtype` and `machine.memory` applied."""
    hardware = _parse(re.sub(r"[\s_]+", "-", name.strip().lower()))
    if hardware is None:
        raise MacftError(
            f"There is no hardware named {name}. Name a Mac, as in m4-pro-24gb, or a card, as in cuda-12gb, or one of "
            f"{listing(HARDWARE)}.{suggestion(name, HARDWARE)}"
        )
    return replace(hardware, device=with_settings(hardware.device, machine))


def _parse(name: str) -> Hardware | None:
    if name in HARDWARE:
        return HARDWARE[name]
    mac = _MAC_NAME.fullmatch(name)
    if mac and int(mac["memory"]) > 0:
        return _mac(mac["chip"], mac["size"], int(mac["memory"]))
    card = _CUDA_NAME.fullmatch(name)
    if card and float(card["memory"]) > 1:
        usable_gib = float(card["memory"]) - 1  # The driver and the display take about a GiB.
        return _nvidia(usable_gib, f"a CUDA card of {card['memory']} GB", HARDWARE["rtx-3060"].teraflops)
    return None
