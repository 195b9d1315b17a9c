"""Running a device's checks, and keeping the passes for as long as the device and its libraries stay the same."""

import math
import os
import platform
from dataclasses import dataclass, replace
from typing import Any

from macft.backends.choice import backend_module
from macft.backends.devices import Device, FastPath
from macft.backends.self_check.checks import Check, checks_for
from macft.backends.versions import library_versions
from macft.cache import recall, remember
from macft.errors import MacftError, first_line
from macft.notices import notice

_SETTINGS = ("MLX_DISABLE_COMPILE", "MLX_METAL", "TORCH_ALLOW_TF32", "NVIDIA_TF32", "TRITON_INTERPRET", "LD_PRELOAD")


@dataclass(frozen=True)
class Outcome:
    name: str
    passed: bool
    gap: float | None
    """None if it did not run, or gave no finite result."""
    tolerance: float
    is_fatal: bool = False
    error: str | None = None

    @property
    def cause(self) -> str:
        size = "not finite" if self.gap is None else f"{self.gap:.1e} off, where {self.tolerance:.0e} is allowed"
        return self.error or f"its results are {size}"


def prove(device: Device, *, compiles: bool = False, records: bool = False, streams: bool = False) -> Device:
    """The device, without the fast paths that are wrong on it. Stops if a plain one is wrong."""
    device, outcomes = run_checks(device, compiles=compiles, records=records, streams=streams, anew=False)
    refuse_if_fatal(device, outcomes)
    for outcome in outcomes:
        if not outcome.passed:
            notice(f"This does not work here, so a slower way is taken: {outcome.name} ({outcome.cause}).")
    return device


def refuse_if_fatal(device: Device, outcomes: list[Outcome]) -> None:
    if wrong := next((outcome for outcome in outcomes if outcome.is_fatal), None):
        raise MacftError(
            f"{device.backend} fails macft's self-check on {device.description} in {device.dtype}, and there is no "
            f"other way to take: {wrong.name} ({wrong.cause}). Try another machine.dtype, machine.device or version "
            f"of {device.backend}, and please report what `macft doctor --check` prints."
        )


def run_checks(
    device: Device, *, compiles: bool, records: bool, anew: bool, streams: bool = True
) -> tuple[Device, list[Outcome]]:
    """A failure is never kept: its cause, such as a missing compiler, may be mended with no change of version."""
    key, outcomes = device_key(device), []
    passed: dict[str, Any] = recall("self-check", key) or {}
    before = dict(passed)
    for check in checks_for(device, compiles=compiles, records=records, streams=streams):
        if check.name in device.failed:
            continue
        is_needed = check.instead_of is None or not device.uses(check.instead_of)
        # A step that passed proves nothing of one that takes other paths.
        entry = " without ".join([check.name, *sorted(device.failed)])
        if not anew and (entry in passed or not is_needed):
            continue
        outcome = _run(check, device)
        passed.pop(entry, None)
        if outcome.passed:
            passed[entry] = outcome.gap
        elif isinstance(check.name, FastPath):
            device = replace(device, failed=device.failed | {check.name})
        else:
            outcome = replace(outcome, is_fatal=is_needed)
        outcomes.append(outcome)
    if passed != before:
        remember("self-check", key, passed)
    return device, outcomes


def _run(check: Check, device: Device) -> Outcome:
    try:
        gap = check.measure(device)
    except Exception as error:
        if backend_module(device.backend, "device").is_out_of_memory(error):
            raise MacftError(f"{device.description} has too little memory even for a small test.") from error
        return Outcome(str(check.name), False, None, check.tolerance, error=first_line(error)[:150])
    return Outcome(str(check.name), gap <= check.tolerance, gap if math.isfinite(gap) else None, check.tolerance)


def device_key(device: Device) -> list[Any]:
    settings = {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
    machine = [platform.node(), platform.platform(), device.description]  # A cluster's machines may share a home.
    return [device.backend, device.kind, device.dtype, device.upcasts, machine, library_versions(), settings]
