"""`macft doctor`: which backend and device would be used and why, and what is wrong with the install."""

import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from typing import TypedDict

from macft.backends import choice, host_memory
from macft.backends.backend import Backend, InstallProblem
from macft.backends.devices import KERNEL_PACKAGES, MODEL_PATHS, Device
from macft.backends.registry import DEVICE_PREFERENCE, backend_of
from macft.backends.self_check.runner import CheckResult, run_checks
from macft.errors import MacftError
from macft.models.weights import quantized_cache
from macft.notices import quiet
from macft.recipe import Machine

_PACKAGES = ("macft", "mlx", "mlx-lm", "torch", "triton", "transformers", "huggingface-hub", "numpy")

Probes = dict[Backend, dict[str, Device | str]]
"""For each backend and device name, the device or the reason why it cannot be used."""


class Problem(TypedDict):
    """Something that is wrong with the install, and the way to fix it."""

    problem: str
    fix: str


class Diagnosis(TypedDict):
    """The result of `macft doctor`. The first four values are None if no device can be used."""

    backend: str | None
    device: str | None
    dtype: str | None
    budget_bytes: int | None
    considered: dict[str, str]
    """Each backend and device in order of preference, with whether it is available or why it is not."""
    versions: dict[str, str]
    kernel_packages: dict[str, str]
    """On CUDA, each optional package that some models gain much from, and whether it is installed."""
    system: str
    available_memory_bytes: int
    hub_login: bool
    quantized_cache: str
    problems: list[Problem]


def diagnose(machine: Machine) -> Diagnosis:
    """Probes every backend and device, and describes the one that these settings would choose."""
    import huggingface_hub

    probes: Probes = {}
    considered = {}
    for backend, device_name in DEVICE_PREFERENCE:
        probe = backend.probe(device_name)
        probes.setdefault(backend, {})[device_name] = probe
        outcome = f"available ({probe.description})" if isinstance(probe, Device) else probe
        considered[f"{backend.name} on {device_name}"] = outcome

    problems = []
    device = None
    try:
        device = choice.choose_device(machine)
    except MacftError as error:
        problem = str(error).removesuffix(" `macft doctor` says more.")
        fix = 'From macft\'s folder, run: pip install ".[torch]" or pip install ".[mlx]".'
        problems.append(InstallProblem(problem, fix))
    problems += _install_problems(probes)

    diagnosis = Diagnosis(
        backend=None,
        device=None,
        dtype=None,
        budget_bytes=None,
        considered=considered,
        versions=_versions(),
        kernel_packages=_kernel_packages(device),
        system=platform.platform(),
        available_memory_bytes=host_memory.available(),
        hub_login=huggingface_hub.get_token() is not None,
        quantized_cache=str(quantized_cache.root()),
        problems=[Problem(problem=problem, fix=fix) for problem, fix in problems],
    )
    if device:
        diagnosis["backend"] = device.backend
        diagnosis["device"] = device.name
        diagnosis["dtype"] = device.dtype
        diagnosis["budget_bytes"] = device.budget
    return diagnosis


def self_check(machine: Machine) -> tuple[Device, list[CheckResult]]:
    """Runs every self-check on the device that these settings choose, whatever results are cached."""
    with quiet(True):
        device = choice.choose_device(machine).with_model_paths(MODEL_PATHS)
    # torch takes a minute to compile for a CPU, where a run does so only if it is told to.
    compiles = machine.compile is True or backend_of(device).compiles_quickly or device.kind == "cuda"
    return run_checks(device, compiles=compiles, cuda_graphs=True, use_cache=False)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _kernel_packages(device: Device | None) -> dict[str, str]:
    if device is None or device.kind != "cuda":
        return {}
    states = {}
    for package in KERNEL_PACKAGES.values():
        if package.is_installed():
            states[package.name] = "installed; `macft doctor --check` tests its kernels"
        elif package.speeds_up:
            states[package.name] = f"not installed; `{package.install_command}` speeds up {package.speeds_up}"
    return states


def _install_problems(probes: Probes) -> Iterator[InstallProblem]:
    platform_problem = choice.platform_problem()
    if platform_problem:
        yield platform_problem
    for backend, device_probes in probes.items():
        cpu_probe = device_probes["cpu"]
        if isinstance(cpu_probe, str) and backend.is_installed():
            fix = f"Install macft's '{backend.name}' extra again, in a new environment."
            yield InstallProblem(f"{cpu_probe}.", fix)
        yield from backend.install_problems(device_probes)
