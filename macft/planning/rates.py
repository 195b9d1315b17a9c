"""Measuring this machine's speed: a few passes of a shallow model as wide as the user's, and a read from its disk."""

import os
import sys
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from macft.backends.devices import Device, FastPath
from macft.backends.registry import backend_of
from macft.backends.runtime_config import RuntimeConfig
from macft.backends.self_check.runner import CACHE_TOPIC, device_key, self_checked
from macft.backends.timing import UNLIMITED_BUDGET, BatchTimer, TimedBatch
from macft.cache import cache_folder, recall, remember
from macft.errors import MacftError
from macft.files import bypass_mac_file_cache
from macft.models.hub import ModelFiles
from macft.models.spec import ModelSpec, spec_from_config
from macft.models.weights.tensor_files import fill_from
from macft.planning.duration import Rates, Work, count_work
from macft.planning.memory import MIB
from macft.planning.planner import Plan

_MAX_HIDDEN_SIZE = 2048
_MAX_LM_HEAD_PARAMETERS = 1 << 23
_HEAD_DIM = 64
# Above this hidden size, a CPU times one block and fewer tokens.
_WIDE_FOR_A_CPU = 1024
_SHORT_ROW = 32
_SECONDS_PER_BATCH = 0.6
# Noise may hide a small share of the time, so each rate is at least this multiple of a plain pass's for a multiply-add.
_LOWEST_RELATIVE_RATES = Work(weights=0, block_matmuls=0.25, lm_head=0.25, attention=1, prefix_attention=1)

_DISK_SAMPLE_BYTES = 128 * MIB
_ASSUMED_DISK_RATE = 1e9


def measured_rates(plan: Plan, files: ModelFiles) -> Rates | None:
    """Returns this machine's rates, or None if the device has no room to measure them.

    Measuring takes some seconds, so the rates are cached for as long as the device and its libraries stay the same.
    """
    backend = backend_of(plan.device)
    bits = plan.workload.bits
    config = _proxy_config(plan.workload.spec, plan.device)
    compiles = plan.runtime.compile and backend.compiles_quickly
    key = ["rates", device_key(plan.device), config, bits, compiles, _usable_cores()]
    cached = recall(CACHE_TOPIC, key)
    if not cached:
        device = replace(self_checked(plan.device, compiles=compiles), budget=UNLIMITED_BUDGET)
        runtime = RuntimeConfig(compile=compiles and device.uses(FastPath.COMPILED_BLOCK))
        try:
            cached = {"seconds": _fit_compute_rates(spec_from_config(config), device, bits, runtime)}
        except (RuntimeError, MemoryError) as error:
            if not backend.is_out_of_memory(error):
                raise
            return None
        remember(CACHE_TOPIC, key, cached)
    rates = Rates(Work(*cached["seconds"]))
    if plan.runtime.stream:
        return replace(rates, disk=_disk_rate(plan, files))
    return rates


def _proxy_config(spec: ModelSpec, device: Device) -> dict[str, object]:
    """Describes a Llama of the model's width, as far as that is quick, with as much work for a token in each block."""
    num_heads = max(1, min(_MAX_HIDDEN_SIZE, spec.hidden_size) // _HEAD_DIM)
    hidden_size = num_heads * _HEAD_DIM

    idle_expert_parameters = spec.parameters - spec.active_parameters
    active_block_parameters = sum(block.parameters for block in spec.blocks) - idle_expert_parameters
    # A Llama's block has 4 + 3 * mlp_ratio squares of its hidden size.
    squares = active_block_parameters / spec.num_hidden_layers / spec.hidden_size**2
    mlp_ratio = min(4, max(1, (squares - 4) / 3))

    is_slow = device.kind == "cpu" and hidden_size > _WIDE_FOR_A_CPU
    return {
        "model_type": "llama",
        "hidden_size": hidden_size,
        "intermediate_size": round(mlp_ratio * num_heads) * _HEAD_DIM,
        "num_attention_heads": num_heads,
        "num_hidden_layers": 1 if is_slow else 2,
        "vocab_size": min(spec.vocab_size, _MAX_LM_HEAD_PARAMETERS // hidden_size),
    }


def _fit_compute_rates(spec: ModelSpec, device: Device, bits: int | None, runtime: RuntimeConfig) -> list[float]:
    """Times five micro-batches, each with much of one kind of `Work`, and solves for the five rates."""
    if device.kind != "cpu":
        tokens = 2048
    elif spec.hidden_size > _WIDE_FOR_A_CPU:
        tokens = 256
    else:
        tokens = 512
    rows = tokens // _SHORT_ROW
    batches = [
        TimedBatch(1, 0, _SHORT_ROW, 1),  # Reading the weights.
        TimedBatch(rows, 0, _SHORT_ROW, 1),  # The blocks' matmuls.
        TimedBatch(rows, 0, _SHORT_ROW, _SHORT_ROW),  # The lm_head.
        TimedBatch(1, 0, 2 * tokens, 1),  # Attention in a long row.
        TimedBatch(rows // 2, tokens, 2 * _SHORT_ROW, 1),  # Attention to a shared prefix.
    ]
    with closing(BatchTimer(spec, device, bits, runtime)) as timer:
        timings = [timer.time(batch, _SECONDS_PER_BATCH) for batch in batches]
    counts = [count_work(spec, timing.arrangement, has_lm_head=True) for timing in timings]
    seconds = [timing.seconds for timing in timings]

    # The kinds of work differ by orders of magnitude, so each is scaled to at most 1 for the fit.
    scale = np.maximum(1, np.max(counts, axis=0))
    scaled_rates, *_ = np.linalg.lstsq(np.array(counts) / scale, seconds, rcond=None)
    plain_rate = seconds[1] / counts[1].block_matmuls
    return np.maximum(scaled_rates / scale, plain_rate * np.array(_LOWEST_RELATIVE_RATES)).tolist()


def _usable_cores() -> list[object]:
    affinity = len(os.sched_getaffinity(0)) if sys.platform == "linux" else None
    return [affinity, os.environ.get("OMP_NUM_THREADS")]


def _disk_rate(plan: Plan, files: ModelFiles) -> float:
    """Measures the disk that blocks will stream from: the model's own, or else that of the quantized cache."""
    workload = plan.workload
    streams_own_files = workload.spec.stored_bits or not workload.bits
    with suppress(OSError, MacftError):
        if streams_own_files and not files.needs_download():
            return _read_rate(max(files.weight_files(), key=lambda path: path.stat().st_size))
    with suppress(OSError):
        return _cache_disk_rate(plan.device)
    return _ASSUMED_DISK_RATE


def _cache_disk_rate(device: Device) -> float:
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    key = ["disk", device_key(device), str(folder), folder.stat().st_dev]
    cached = recall(CACHE_TOPIC, key)
    if not cached:
        with tempfile.TemporaryDirectory(dir=folder) as scratch, Path(scratch, "sample").open("wb") as file:
            _bypass_page_cache(file.fileno())
            file.write(os.urandom(MIB) * (_DISK_SAMPLE_BYTES // MIB))
            os.fsync(file.fileno())
            cached = {"rate": _read_rate(Path(file.name))}
        remember(CACHE_TOPIC, key, cached)
    return float(cached["rate"])


def _read_rate(path: Path) -> float:
    """Times a read from the middle of a file, in bytes a second."""
    file_size = path.stat().st_size
    buffer = np.ones(min(_DISK_SAMPLE_BYTES, file_size), np.uint8)  # Written to, so that no page faults are timed.
    with path.open("rb", buffering=0) as file:
        _bypass_page_cache(file.fileno())
        file.seek((file_size - len(buffer)) // 2)
        started = time.perf_counter()
        fill_from(file, buffer.data)
    return len(buffer) / (time.perf_counter() - started)


def _bypass_page_cache(descriptor: int) -> None:
    bypass_mac_file_cache(descriptor)
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
