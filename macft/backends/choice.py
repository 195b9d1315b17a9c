"""Choosing the device to run on, and loading a model onto it."""

import platform
import subprocess
import sys
from dataclasses import replace
from importlib import import_module

from macft.adapters.adapter import Adapter
from macft.backends import host_memory
from macft.backends.backend import Backend, InstallProblem
from macft.backends.devices import Device, UnusableDevice
from macft.backends.load_checks import check_on_loading, needs_check, say_if_unverified
from macft.backends.load_spec import LoadSpec
from macft.backends.model_runner import ModelRunner
from macft.backends.placement import place
from macft.backends.process_group import ProcessGroup, SingleProcess
from macft.backends.registry import BACKENDS, DEVICE_PREFERENCE, any_backend_installed, backend_of
from macft.errors import MacftError
from macft.notices import notice
from macft.recipe import Machine

_OLDEST_MACOS = 14


def choose_device(machine: Machine) -> Device:
    """Returns the best device that works and that the `machine.*` settings allow."""
    reasons: list[str] = []
    for backend, device_name in _candidates(machine):
        with host_memory.fewer_collections():
            device = backend.probe(device_name)
        if not isinstance(device, Device):
            reasons.append(device)
            continue
        unusable = [reason for reason in reasons if isinstance(reason, UnusableDevice)]
        for reason in [*unusable, *device.skipped_cards]:
            notice(f"Using {device.name}, since {reason}.")
        return with_settings(device, machine)

    message = f"There is nothing to run on: {'; '.join(dict.fromkeys(reasons))}."
    if not any_backend_installed():
        problem = platform_problem()
        if problem:
            message += f" {problem.problem} {problem.fix}"
    raise MacftError(f"{message} `macft doctor` says more.")


def may_need_module(machine: Machine, module: str) -> bool:
    """Tells whether `choose_device` would get as far as a backend that imports this module. It does not import it."""
    for backend, device_name in _candidates(machine):
        if module in backend.required_modules:
            return True
        if isinstance(backend.probe(device_name), Device):
            return False
    return False


def _candidates(machine: Machine) -> list[tuple[Backend, str]]:
    """Lists the backends and device names to try, the best first."""
    wanted_backend: str = machine.backend
    launcher = launcher_backend()
    if launcher:
        if machine.backend not in ("auto", launcher.name):
            raise MacftError(
                f"This launcher starts ranks for {launcher.name}, but machine.backend is {machine.backend}."
            )
        wanted_backend = launcher.name

    allowed = [(backend, kind) for backend, kind in DEVICE_PREFERENCE if wanted_backend in ("auto", backend.name)]
    if machine.device == "auto":
        return allowed
    wanted_kind = machine.device.partition(":")[0]
    candidates = [(backend, machine.device) for backend, kind in allowed if kind == wanted_kind]
    if not candidates:
        offered = " or ".join(kind for _, kind in allowed)
        raise MacftError(f"The {wanted_backend} backend has no device {machine.device}. It has {offered}.")
    return candidates


def with_settings(device: Device, machine: Machine) -> Device:
    """Applies `machine.dtype` and `machine.memory` to a device."""
    if machine.dtype == "bfloat16" and device.dtype == "float16":
        raise MacftError(f"{device.description} has no real bfloat16. Use machine.dtype=float16, or leave it at auto.")
    if machine.dtype != "auto":
        device = replace(device, dtype=machine.dtype)
    if machine.memory != "auto":
        device = replace(device, budget=int(machine.memory))
    return device


def load_model_runner(load_spec: LoadSpec, *, checks: bool = True) -> ModelRunner:
    """Loads a model onto its device. With `checks`, a model that macft's tests do not cover must pass a trial first."""
    has_all_layers = len(load_spec.resolved_placement.layers) == load_spec.weights.spec.num_hidden_layers
    image_refusal = None
    if checks and not has_all_layers and needs_check(load_spec):
        image_refusal = _check_whole_model(load_spec)
        checks = False

    with host_memory.fewer_collections():
        model_runner_class = backend_of(load_spec.device).model_runner_class()
    host_memory.freeze_imports()
    model_runner = model_runner_class(load_spec)
    model_runner.image_refusal = image_refusal
    if not checks:
        return model_runner
    try:
        if needs_check(load_spec):
            check_on_loading(load_spec, model_runner)
    except BaseException:
        model_runner.close()
        raise
    say_if_unverified(load_spec)
    return model_runner


def _check_whole_model(load_spec: LoadSpec) -> MacftError | None:
    """Runs the load checks on a rank that holds only some of the blocks, by streaming all of them from disk.

    Returns the error with which images must be refused, if they must.
    """
    model_spec = load_spec.weights.spec
    all_streamed = place(model_spec, load_spec.device, stream=model_spec.num_hidden_layers)
    placement = replace(all_streamed, buffers=1)
    whole_model = LoadSpec(
        load_spec.weights.as_stored, Adapter(), load_spec.device, has_lm_head=False, placement=placement
    )
    model_runner = load_model_runner(whole_model)
    model_runner.close()
    return model_runner.image_refusal


def process_bytes(device: Device, *libraries: str) -> int:
    """Returns what the process itself adds to the peak, once the backend and these other libraries are imported."""
    if not device.peak_is_resident_size:
        return 0
    with host_memory.fewer_collections():
        backend_of(device).model_runner_class()
        for library in libraries:
            import_module(library)
    return host_memory.resident()


def launcher_backend() -> Backend | None:
    """Returns the backend whose launcher started this process as one of several ranks."""
    for backend in BACKENDS.values():
        if backend.launched_rank() is not None:
            return backend
    return None


def is_first_rank() -> bool:
    launcher = launcher_backend()
    return launcher is None or launcher.launched_rank() == 0


def join_process_group(device: Device) -> ProcessGroup:
    if launcher_backend() is None:
        return SingleProcess()
    return backend_of(device).join_process_group(device)


def platform_problem() -> InstallProblem | None:
    """Explains why pip finds no backend on some Macs."""
    if sys.platform != "darwin":
        return None
    if platform.machine() == "arm64":
        version = platform.mac_ver()[0]
        major = version.partition(".")[0]
        if not major or int(major) >= _OLDEST_MACOS:
            return None
        return InstallProblem(
            f"This is macOS {version}, and MLX needs macOS {_OLDEST_MACOS} or newer.",
            "Update macOS, and install macft again.",
        )
    translated = subprocess.run(["/usr/sbin/sysctl", "-in", "sysctl.proc_translated"], capture_output=True, text=True)
    if translated.stdout.strip() == "1":
        return InstallProblem(
            "This Python runs under Rosetta, as an Intel program, so pip finds no MLX for it.",
            "Install an arm64 Python, make a new environment with it, and install macft again.",
        )
    return InstallProblem(
        "This is an Intel Mac. MLX does not run on it, and pip's torch for it ends at 2.2.2, which is too old.",
        "conda-forge builds newer ones: try `conda install -c conda-forge pytorch`, then machine.device=cpu.",
    )
