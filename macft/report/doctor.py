"""Which backend and device would be used and why, and what is wrong with the install."""

import platform
import sys
from importlib import metadata
from typing import Any

from macft.backends import choice, host_memory
from macft.backends.devices import Device, PassedOver
from macft.backends.self_check.verdict import Outcome, run_checks
from macft.errors import MacftError
from macft.models.weights import quantized_cache
from macft.notices import quiet
from macft.recipe import Machine

_PACKAGES = ("macft", "mlx", "mlx-lm", "torch", "triton", "transformers", "huggingface-hub", "numpy")
_SLOW_BLAS_RATE = 10e9


def diagnose(machine: Machine) -> dict[str, Any]:
    import huggingface_hub

    probes = {f"{backend} on {name}": choice.probe(backend, name) for backend, name in choice.PREFERENCE}
    problems, device = [], None
    try:
        device = choice.choose_device(machine)
    except MacftError as error:
        fix = 'From macft\'s folder, run: pip install ".[torch]" or pip install ".[mlx]".'
        problems.append({"problem": str(error).removesuffix(" `macft doctor` says more."), "fix": fix})
    return {
        "backend": device and device.backend,
        "device": device and device.name,
        "dtype": device and device.dtype,
        "budget_bytes": device and device.budget,
        "considered": {
            name: f"available ({found.description})" if isinstance(found, Device) else found
            for name, found in probes.items()
        },
        "versions": {"python": platform.python_version()} | _versions(),
        "system": platform.platform(),
        "available_memory_bytes": host_memory.available(),
        "hub_login": huggingface_hub.get_token() is not None,
        "quantized_cache": str(quantized_cache.root()),
        "problems": problems + _problems(probes),
    }


def self_check(machine: Machine) -> tuple[Device, list[Outcome]]:
    """Every check anew, whatever the cache holds."""
    with quiet(True):
        device = choice.choose_device(machine)
    # torch takes a minute to compile for a CPU, where a run does so only if it is told to.
    compiles = machine.compile is True or device.backend == "mlx" or device.kind == "cuda"
    return run_checks(device, compiles=compiles, records=True, anew=True)


def _versions() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {name: distribution.version for name, distribution in found.items() if distribution}


def _problems(probes: dict[str, Device | str]) -> list[dict[str, str]]:
    problems = []
    if explanation := choice.platform_problem():
        problems.append(explanation)
    cuda = probes["torch on cuda"]
    if sys.platform == "win32" and isinstance(cuda, str) and "built without CUDA" in cuda:
        fix = "With an NVIDIA card, install the CUDA build that pytorch.org's page Get Started names for Windows."
        problems.append(("On Windows, pip's torch has no CUDA, so macft runs on the CPU.", fix))
    elif isinstance(cuda, PassedOver):
        fix = (
            "nvidia-smi shows what uses the card, and the newest CUDA that its driver supports. Free the card, update "
            "the driver, or install a build of torch for that CUDA and that card."
        )
        if "built without CUDA" in cuda:
            fix = "Install the CUDA build of torch that pytorch.org's page Get Started names."
        problems.append((f"An NVIDIA card is there, but {cuda}.", fix))
    for backend in ("mlx", "torch"):
        if isinstance(found := probes[f"{backend} on cpu"], str) and choice.is_installed(backend):
            problems.append((f"{found}.", f"Install macft's '{backend}' extra again, in a new environment."))
    if sys.platform == "linux" and isinstance(probes["mlx on cpu"], Device):
        rate = choice.backend_module("mlx", "device").cpu_matrix_rate()
        if rate < _SLOW_BLAS_RATE:
            fix = "For MLX, install libopenblas0-pthread and set LD_PRELOAD=libopenblas.so.0. torch is not affected."
            problems.append((f"MLX's own BLAS on Linux is slow: {rate / 1e9:.1f} GFLOP/s.", fix))
    return [{"problem": problem, "fix": fix} for problem, fix in problems]
