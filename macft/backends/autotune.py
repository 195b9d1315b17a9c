"""Where the faster way depends on the chip, a GPU times both. Its verdicts are kept with the self-check's."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from macft.backends.choice import backend_module
from macft.backends.devices import Device, FastPath
from macft.backends.model_runner import RuntimeConfig
from macft.backends.self_check.verdict import device_key, run_checks
from macft.backends.timing import Case, Timer
from macft.cache import recall, remember
from macft.models.architecture import Architecture, architecture_from
from macft.notices import say

CHOICES = {
    "dtype": "float16 beside bfloat16",
    "unpacks_from": "packed matrices beside unpacked ones",
    "least_share": "the sharing of short prefixes",
}
"""The fields of a `Device` that are chosen here, and what is timed for each."""
_CONFIG = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16}
_CONFIG |= {"num_hidden_layers": 1, "vocab_size": 256}
_ROW, _ROW_COUNTS, _PREFIXES = 256, (1, 2, 8), (16, 32, 64)
_SECONDS_FOR_A_CASE = 0.25
_CLEARLY_FASTER = 0.9  # A smaller lead may be noise, so the usual way stays.


def choices_of(device: Device) -> dict[str, Any]:
    return {name: getattr(device, name) for name in CHOICES}


def tuned(device: Device, architecture: Architecture, bits: int | None, *, may_change_dtype: bool) -> Device:
    """Only what this model can use is timed."""
    if device.kind == "cpu":
        return device
    is_apple = device.kind in ("gpu", "mps") and device.dtype == "bfloat16"
    if may_change_dtype and is_apple and architecture.family.verified and not architecture.family.overflows_float16:
        device = _chosen(device, "dtype", _faster_dtype)
    if bits and device.backend == "mlx":
        device = _chosen(device, "unpacks_from", _rows_that_repay_unpacking)
    return device if architecture.family.is_encoder else _chosen(device, "least_share", _share_that_repays)


def _chosen(device: Device, name: str, measure: Callable[[Device], Any]) -> Device:
    key = [name, device_key(device)]
    if (known := recall("self-check", key)) is None:
        say(f"Timing {CHOICES[name]} on {device.description}. This is done once.")
        try:
            known = {"value": measure(replace(_checked(device), budget=1 << 40))}
        except (RuntimeError, MemoryError) as error:
            if not backend_module(device.backend, "device").is_out_of_memory(error):
                raise
            return device
        remember("self-check", key, known)
    return replace(device, **{name: known["value"]})


def _faster_dtype(device: Device) -> str:
    """An M1 or M2 only emulates bfloat16."""
    half, outcomes = run_checks(replace(device, dtype="float16"), compiles=False, records=False, anew=False)
    if not all(outcome.passed for outcome in outcomes):
        return device.dtype
    usual, other = (_seconds(own, None, [Case(2, 0, _ROW, _ROW)])[0] for own in (device, half))
    return half.dtype if other < _CLEARLY_FASTER * usual else device.dtype


def _rows_that_repay_unpacking(device: Device) -> int | None:
    """The fewest tokens from which on it is faster to unpack a matrix than to multiply it packed."""
    if not device.uses(FastPath.QUANTIZED_MATMUL):
        return None
    cases = [Case(count, 0, _ROW, _ROW) for count in _ROW_COUNTS]
    packed, unpacked = (_seconds(replace(device, unpacks_from=start), 4, cases) for start in (None, 1))
    wins = [other < _CLEARLY_FASTER * usual for usual, other in zip(packed, unpacked)]
    return next((_ROW * count for at, count in enumerate(_ROW_COUNTS) if all(wins[at:])), None)


def _share_that_repays(device: Device) -> float:
    """Keys must be gathered for a shared prefix, which can cost more than a short one saves."""
    count = _ROW_COUNTS[-1]
    cases = [Case(count, prefix, _ROW - prefix, _ROW // 2) for prefix in _PREFIXES]
    shared, apart = (_seconds(replace(device, least_share=least), None, cases) for least in (0.0, 1.0))
    lost = [prefix for prefix, usual, other in zip(_PREFIXES, shared, apart) if other < _CLEARLY_FASTER * usual]
    return 1.5 * max(lost) / _ROW * (count - 1) / count if lost else device.least_share


def _checked(device: Device) -> Device:
    return run_checks(device, compiles=False, records=False, anew=False, streams=False)[0]


def _seconds(device: Device, bits: int | None, cases: list[Case]) -> list[float]:
    runtime = RuntimeConfig(queues=device.backend == "mlx")
    with closing(Timer(architecture_from(_CONFIG), device, bits, runtime)) as timer:
        return [timer.time(case, _SECONDS_FOR_A_CASE)[1] for case in cases]
