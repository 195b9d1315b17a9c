"""Running a device's checks. A pass is cached for as long as the device and its libraries stay the same."""

import math
import os
import platform
from dataclasses import dataclass, replace

from macft.backends.devices import Device, FastPath
from macft.backends.registry import backend_of
from macft.backends.self_check.checks import Check, checks_for
from macft.backends.versions import library_versions
from macft.cache import recall, remember
from macft.errors import MacftError, first_line
from macft.notices import notice

CACHE_TOPIC = "self-check"
# The prefixes of the environment variables that change which kernels run.
_KERNEL_VARIABLES = (
    "MLX_DISABLE_COMPILE",
    "MLX_METAL",
    "TORCH_ALLOW_TF32",
    "NVIDIA_TF32",
    "TRITON_INTERPRET",
    "LD_PRELOAD",
)


@dataclass(frozen=True)
class CheckResult:
    """One check's result, as `macft doctor --check --json` prints it."""

    name: str
    passed: bool
    gap: float | None
    """The relative error. None if the check raised, or its results were not finite."""
    tolerance: float
    is_fatal: bool = False
    """Whether it failed, is needed, and has no fallback."""
    error: str | None = None

    @property
    def cause(self) -> str:
        if self.error:
            return self.error
        if self.gap is None:
            return "its results are not finite"
        return f"its results are {self.gap:.1e} off, where {self.tolerance:.0e} is allowed"


def self_checked(device: Device, *, compiles: bool = False, cuda_graphs: bool = False, streams: bool = False) -> Device:
    """Returns the device without the fast paths that are wrong on it. Refuses it if a plain implementation is wrong."""
    device, results = run_checks(device, compiles=compiles, cuda_graphs=cuda_graphs, streams=streams, use_cache=True)
    refuse_if_fatal(device, results)
    for result in results:
        if not result.passed:
            notice(f"This does not work here, so a slower way is taken: {result.name} ({result.cause}).")
    return device


def refuse_if_fatal(device: Device, results: list[CheckResult]) -> None:
    for result in results:
        if result.is_fatal:
            raise MacftError(
                f"{device.backend} fails macft's self-check on {device.description} in {device.dtype}, and there is "
                f"no other way to take: {result.name} ({result.cause}). Try another machine.dtype, machine.device or "
                f"version of {device.backend}, and please report what `macft doctor --check` prints."
            )


def run_checks(
    device: Device, *, compiles: bool, cuda_graphs: bool, use_cache: bool, streams: bool = True
) -> tuple[Device, list[CheckResult]]:
    """Returns the device without the fast paths that failed, and the result of each check that was run.

    A failure is never cached, since its cause, such as a missing compiler, may be mended with no change of version.
    """
    key = device_key(device)
    cached_passes = recall(CACHE_TOPIC, key) or {}
    passes = dict(cached_passes)
    results = []
    for check in checks_for(device, compiles=compiles, cuda_graphs=cuda_graphs, streams=streams):
        if check.name in device.failed:
            continue
        is_needed = check.fallback_for is None or not device.uses(check.fallback_for)
        # A step that passed with some fast paths proves nothing about a step without them.
        entry = " without ".join([check.name, *sorted(device.failed)])
        if use_cache and (entry in passes or not is_needed):
            continue

        result = _run(check, device)
        passes.pop(entry, None)
        if result.passed:
            passes[entry] = result.gap
        elif isinstance(check.name, FastPath):
            device = device.without(check.name)
        else:
            result = replace(result, is_fatal=is_needed)
        results.append(result)
    if passes != cached_passes:
        remember(CACHE_TOPIC, key, passes)
    return device, results


def _run(check: Check, device: Device) -> CheckResult:
    name = str(check.name)
    try:
        gap = check.measure(device)
    except Exception as error:  # A broken kernel may raise anything, and that is a failed check.
        if backend_of(device).is_out_of_memory(error):
            raise MacftError(f"{device.description} has too little memory even for a small test.") from error
        return CheckResult(name, passed=False, gap=None, tolerance=check.tolerance, error=first_line(error)[:150])
    if not math.isfinite(gap):
        return CheckResult(name, passed=False, gap=None, tolerance=check.tolerance)
    return CheckResult(name, passed=gap <= check.tolerance, gap=gap, tolerance=check.tolerance)


def device_key(device: Device) -> list[object]:
    """Returns all that a cached check or timing of this device depends on."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_KERNEL_VARIABLES)}
    machine = [platform.node(), platform.platform(), device.description]  # A cluster's machines may share a home.
    return [device.backend, device.kind, device.dtype, device.upcasts, machine, library_versions(), variables]
