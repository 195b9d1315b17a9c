"""Measuring this machine: a few steps of a short model as wide as the user's, and a read from its disk."""

import os
import sys
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from macft.backends.choice import backend_module
from macft.backends.devices import Device, FastPath
from macft.backends.model_runner import RuntimeConfig
from macft.backends.self_check.verdict import device_key, prove
from macft.backends.timing import Case, Timer
from macft.cache import cache_folder, recall, remember
from macft.errors import MacftError
from macft.files import bypass_mac_file_cache
from macft.models.architecture import Architecture, architecture_from
from macft.models.hub import ModelFiles
from macft.models.weights.tensor_files import fill_from
from macft.planning.duration import Rates, work_of
from macft.planning.planner import Plan

_WIDEST, _NARROW, _HEAD_SIZE = 2048, 1024, 64
_SHORT_ROW, _SECONDS_FOR_A_CASE = 32, 0.6
_BYTES_READ, _ASSUMED_DISK_RATE = 1 << 27, 1e9


def measured_rates(plan: Plan, files: ModelFiles) -> Rates | None:
    """They take some seconds, and are kept for as long as the device and its libraries stay the same.

    None if the device has no room for the measurement.
    """
    config, compiles = (
        _config(plan.work.architecture, plan.device),
        plan.runtime.compile and plan.device.backend == "mlx",
    )
    key = ["rates", device_key(plan.device), config, plan.work.bits, compiles, _cores()]
    if not (known := recall("self-check", key)):
        device = replace(prove(plan.device, compiles=compiles), budget=1 << 40)
        runtime = RuntimeConfig(compile=compiles and device.uses(FastPath.COMPILED_BLOCK))
        try:
            known = {"seconds": _arithmetic(architecture_from(config), device, plan.work.bits, runtime)}
        except (RuntimeError, MemoryError) as error:
            if not backend_module(device.backend, "device").is_out_of_memory(error):
                raise
            return None
        remember("self-check", key, known)
    rates = Rates(tuple(known["seconds"]))
    return replace(rates, disk=_disk_rate(plan, files)) if plan.runtime.stream else rates


def _config(architecture: Architecture, device: Device) -> dict[str, object]:
    """A Llama of the model's width, as far as that is quick, and with as much work for each token in a block."""
    hidden = min(_WIDEST, max(1, architecture.hidden_size // _HEAD_SIZE) * _HEAD_SIZE)
    block = architecture.active_parameters - architecture.parameters + sum(b.parameters for b in architecture.blocks)
    ratio = block / architecture.num_layers / architecture.hidden_size**2
    inner = min(4, max(1, (ratio - 4) / 3)) * hidden
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": round(inner / _HEAD_SIZE) * _HEAD_SIZE,
        "num_attention_heads": hidden // _HEAD_SIZE,
        "num_hidden_layers": 1 if hidden > _NARROW and device.kind == "cpu" else 2,
        "vocab_size": min(architecture.vocab_size, (1 << 23) // hidden),
    }


def _arithmetic(architecture: Architecture, device: Device, bits: int | None, runtime: RuntimeConfig) -> list[float]:
    """Five micro-batches, each with much of one kind of work, settle the five rates."""
    tokens = 2048 if device.kind != "cpu" else 256 if architecture.hidden_size > _NARROW else 512
    many = tokens // _SHORT_ROW
    cases = [Case(1, 0, _SHORT_ROW, 1), Case(many, 0, _SHORT_ROW, 1), Case(many, 0, _SHORT_ROW, _SHORT_ROW)]
    cases += [Case(1, 0, 2 * tokens, 1), Case(many // 2, tokens, 2 * _SHORT_ROW, 1)]
    with closing(Timer(architecture, device, bits, runtime)) as timer:
        arranged, times = zip(*(timer.time(case, _SECONDS_FOR_A_CASE) for case in cases))
    counts = [work_of(timer.weights.architecture, own, has_lm_head=True) for own in arranged]
    scale = np.maximum(1, np.max(counts, axis=0))
    found = np.linalg.lstsq(np.array(counts) / scale, times, rcond=None)[0] / scale
    least = times[1] / counts[1][1] * np.array([0, 0.25, 0.25, 1, 1])  # Noise may hide a small share.
    return np.maximum(found, least).tolist()


def _cores() -> list[object]:
    return [len(os.sched_getaffinity(0)) if sys.platform == "linux" else None, os.environ.get("OMP_NUM_THREADS")]


def _disk_rate(plan: Plan, files: ModelFiles) -> float:
    """Of the disk that blocks will stream from: the model's own, or else the cache's."""
    with suppress(OSError, MacftError):
        if (plan.work.architecture.stored_bits or not plan.work.bits) and not files.needs_download():
            return _read_rate(max(files.weight_files(), key=lambda path: path.stat().st_size))
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        key = ["disk", device_key(plan.device), str(cache_folder()), cache_folder().stat().st_dev]
        if not (known := recall("self-check", key)):
            with tempfile.TemporaryDirectory(dir=cache_folder()) as folder, Path(folder, "sample").open("wb") as file:
                _bypass_cache(file.fileno())
                file.write(os.urandom(1 << 20) * (_BYTES_READ >> 20))
                os.fsync(file.fileno())
                remember("self-check", key, known := {"rate": _read_rate(Path(file.name))})
        return float(known["rate"])
    return _ASSUMED_DISK_RATE


def _read_rate(path: Path) -> float:
    with path.open("rb", buffering=0) as file:
        _bypass_cache(file.fileno())
        room = np.ones(min(_BYTES_READ, path.stat().st_size), np.uint8)
        file.seek((path.stat().st_size - len(room)) // 2)
        started = time.perf_counter()
        fill_from(file, room.data)
    return len(room) / (time.perf_counter() - started)


def _bypass_cache(descriptor: int) -> None:
    bypass_mac_file_cache(descriptor)
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
