"""`macft doctor`: which backend and device would be used and why, and what is wrong with the install."""

import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from typing import TypedDict

from macft.backends import choice, host_memory
from macft.backends.devices import Device, PassedOver
from macft.backends.self_check.verdict import Outcome, run_checks
from macft.errors import MacftError
from macft.models.weights import quantized_cache
from macft.notices import quiet
from macft.recipe import Machine

_PACKAGES = ("macft", "mlx", "mlx-lm", "torch", "triton", "transformers", "huggingface-hub", "numpy")
# Any tuned BLAS multiplies matrices faster than this, in operations per second.
_SLOW_BLAS_RATE = 10e9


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
    system: str
    available_memory_bytes: int
    hub_login: bool
    quantized_cache: str
    problems: list[Problem]


def diagnose(machine: Machine) -> Diagnosis:
    """Probes every backend and device, and describes the one that these settings would choose."""
    import huggingface_hub

    # A probe gives the device, or the reason why it cannot be used.
    probes = {f"{backend} on {name}": choice.probe(backend, name) for backend, name in choice.PREFERENCE}
    considered = {}
    for name, probe in probes.items():
        considered[name] = f"available ({probe.description})" if isinstance(probe, Device) else probe

    problems = []
    device = None
    try:
        device = choice.choose_device(machine)
    except MacftError as error:
        problem = str(error).removesuffix(" `macft doctor` says more.")
        fix = 'From macft\'s folder, run: pip install ".[torch]" or pip install ".[mlx]".'
        problems.append(Problem(problem=problem, fix=fix))

    diagnosis = Diagnosis(
        backend=None,
        device=None,
        dtype=None,
        budget_bytes=None,
        considered=considered,
        versions=_versions(),
        system=platform.platform(),
        available_memory_bytes=host_memory.available(),
        hub_login=huggingface_hub.get_token() is not None,
        quantized_cache=str(quantized_cache.root()),
        problems=[*problems, *_install_problems(probes)],
    )
    if device:
        diagnosis["backend"] = device.backend
        diagnosis["device"] = device.name
        diagnosis["dtype"] = device.dtype
        diagnosis["budget_bytes"] = device.budget
    return diagnosis


def self_check(machine: Machine) -> tuple[Device, list[Outcome]]:
    """Runs every self-check on the device that these settings choose, whatever results are cached."""
    with quiet(True):
        device = choice.choose_device(machine)
    # torch takes a minute to compile for a CPU, where a run does so only if it is told to.
    compiles = machine.compile is True or device.backend == "mlx" or device.kind == "cuda"
    return run_checks(device, compiles=compiles, records=True, anew=True)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _install_problems(probes: dict[str, Device | str]) -> Iterator[Problem]:
    platform_problem = choice.platform_problem()
    if platform_problem:
        problem, fix = platform_problem
        yield Problem(problem=problem, fix=fix)

    yield from _cuda_problems(probes["torch on cuda"])

    for backend in ("mlx", "torch"):
        cpu_probe = probes[f"{backend} on cpu"]
        if isinstance(cpu_probe, str) and choice.is_installed(backend):
            fix = f"Install macft's '{backend}' extra again, in a new environment."
            yield Problem(problem=f"{cpu_probe}.", fix=fix)

    if sys.platform == "linux" and isinstance(probes["mlx on cpu"], Device):
        rate = choice.backend_module("mlx", "device").cpu_matrix_rate()
        if rate < _SLOW_BLAS_RATE:
            fix = "For MLX, install libopenblas0-pthread and set LD_PRELOAD=libopenblas.so.0. torch is not affected."
            yield Problem(problem=f"MLX's own BLAS on Linux is slow: {rate / 1e9:.1f} GFLOP/s.", fix=fix)


def _cuda_problems(probe: Device | str) -> Iterator[Problem]:
    torch_lacks_cuda = isinstance(probe, str) and "built without CUDA" in probe
    if sys.platform == "win32" and torch_lacks_cuda:
        fix = "With an NVIDIA card, install the CUDA build that pytorch.org's page Get Started names for Windows."
        yield Problem(problem="On Windows, pip's torch has no CUDA, so macft runs on the CPU.", fix=fix)
    elif isinstance(probe, PassedOver):
        if torch_lacks_cuda:
            fix = "Install the CUDA build of torch that pytorch.org's page Get Started names."
        else:
            fix = (
                "nvidia-smi shows what uses the card, and the newest CUDA that its driver supports. Free the card, "
                "update the driver, or install a build of torch for that CUDA and that card."
            )
        yield Problem(problem=f"An NVIDIA card is there, but {probe}.", fix=fix)
