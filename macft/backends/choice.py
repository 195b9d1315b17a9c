"""Choosing the backend and the device, and loading the one chosen."""

import os
import platform
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from typing import Any

from macft.adapters.adapter import Adapter
from macft.backends import host_memory
from macft.backends.devices import Device, PassedOver
from macft.backends.load_checks import check_on_loading, needs_check, say_if_unverified
from macft.backends.model_runner import LoadSpec, ModelRunner
from macft.backends.placement import place
from macft.backends.process_group import ProcessGroup, SingleProcess
from macft.errors import MacftError, first_line, is_importable
from macft.notices import notice
from macft.recipe import Machine

PREFERENCE = (("mlx", "gpu"), ("torch", "cuda"), ("torch", "mps"), ("torch", "cpu"), ("mlx", "cpu"))
_OLDEST_MACOS = 14
_PACKAGES = {"mlx": ("mlx.core", "mlx_lm"), "torch": ("torch",)}


def choose_device(machine: Machine) -> Device:
    launched = launcher_backend()
    if launched and machine.backend not in ("auto", launched):
        raise MacftError(f"This launcher starts ranks for {launched}, but machine.backend is {machine.backend}.")
    backend = launched or machine.backend
    candidates = [
        (name, kind if machine.device == "auto" else machine.device)
        for name, kind in PREFERENCE
        if backend in ("auto", name) and machine.device.partition(":")[0] in ("auto", kind)
    ]
    if not candidates:
        offered = " or ".join(kind for name, kind in PREFERENCE if name == backend)
        raise MacftError(f"The {backend} backend has no device {machine.device}. It has {offered}.")
    reasons: list[str] = []
    for name, wanted in candidates:
        found = probe(name, wanted)
        if isinstance(found, Device):
            for reason in [*(reason for reason in reasons if isinstance(reason, PassedOver)), *found.passed_over]:
                notice(f"Using {found.name}, since {reason}.")
            return with_settings(found, machine)
        reasons.append(found)
    hint = "" if any(map(is_installed, _PACKAGES)) else "".join(f" {part}" for part in platform_problem() or ())
    raise MacftError(
        f"There is nothing to run on: {'; '.join(dict.fromkeys(reasons))}.{hint} `macft doctor` says more."
    )


def probe(backend: str, device: str) -> Device | str:
    """The device, or the reason why it cannot be used."""
    if not is_installed(backend):
        return f"{backend} is not installed (macft's '{backend}' extra has it)"
    try:
        return backend_module(backend, "device").probe(device)
    except (ImportError, OSError) as error:
        return f"{backend} is installed but does not load ({first_line(error)})"


def with_settings(device: Device, machine: Machine) -> Device:
    if machine.dtype == "bfloat16" and device.dtype == "float16":
        raise MacftError(f"{device.description} has no real bfloat16. Use machine.dtype=float16, or leave it at auto.")
    dtype = device.dtype if machine.dtype == "auto" else machine.dtype
    return replace(device, dtype=dtype, budget=device.budget if machine.memory == "auto" else int(machine.memory))


def load_model_runner(load_spec: LoadSpec, *, checks: bool = True) -> ModelRunner:
    architecture = load_spec.weights.architecture
    if checks and len(load_spec.placed.layers) < architecture.num_layers and needs_check(load_spec):
        # This rank has only some of the blocks. For the check, it reads all of them from disk, one at a time.
        placement = replace(place(architecture, load_spec.device, architecture.num_layers), buffers=1)
        load_model_runner(
            LoadSpec(load_spec.weights.as_stored, Adapter(), load_spec.device, False, placement=placement)
        ).close()
        checks = False
    backend: ModelRunner = backend_module(load_spec.device.backend, "model_runner").load(load_spec)
    try:
        if checks and needs_check(load_spec):
            check_on_loading(load_spec, backend)
    except BaseException:
        backend.close()
        raise
    if checks:
        say_if_unverified(load_spec)
    return backend


def process_bytes(device: Device, *libraries: str) -> int:
    """What the process adds to the peak, once the backend and any other libraries are loaded."""
    if not device.counts_the_process:
        return 0
    for name in (f"macft.backends.{device.backend}.model_runner", *libraries):
        import_module(name)
    return host_memory.resident()


def join_ranks(device: Device) -> ProcessGroup:
    return backend_module(device.backend, "process_group").join(device) if launcher_backend() else SingleProcess()


def launcher_backend() -> str | None:
    """The backend whose launcher started this process as one of several."""
    if "MLX_RANK" in os.environ or int(os.environ.get("OMPI_COMM_WORLD_SIZE", "1")) > 1:
        return "mlx"
    return "torch" if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ else None


def is_first_rank() -> bool:
    names = ("MLX_RANK", "OMPI_COMM_WORLD_RANK") if launcher_backend() == "mlx" else ("RANK",)
    return not launcher_backend() or all(os.environ.get(name, "0") == "0" for name in names)


def is_installed(backend: str) -> bool:
    return all(is_importable(package) for package in _PACKAGES[backend])


def platform_problem() -> tuple[str, str] | None:
    """Why pip finds no backend on some Macs, and the fix."""
    if sys.platform != "darwin":
        return None
    if platform.machine() == "arm64":
        version = platform.mac_ver()[0]
        is_old = int(version.partition(".")[0] or _OLDEST_MACOS) < _OLDEST_MACOS
        problem = f"This is macOS {version}, and MLX needs macOS {_OLDEST_MACOS} or newer."
        return (problem, "Update macOS, and install macft again.") if is_old else None
    translated = subprocess.run(["/usr/sbin/sysctl", "-in", "sysctl.proc_translated"], capture_output=True, text=True)
    if translated.stdout.strip() == "1":
        return (
            "This Python runs under Rosetta, as an Intel program, so pip finds no MLX for it.",
            "Install an arm64 Python, make a new environment with it, and install macft again.",
        )
    return (
        "This is an Intel Mac. MLX does not run on it, and pip's torch for it ends at 2.2.2, which is too old.",
        "conda-forge builds newer ones: try `conda install -c conda-forge pytorch`, then machine.device=cpu.",
    )


def backend_module(backend: str, name: str) -> Any:
    return import_module(f"macft.backends.{backend}.{name}")
