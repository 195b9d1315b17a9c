"""Where the faster of two implementations depends on the chip, a GPU times both once, and the result is cached."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

from macft.backends.backend import TimedExperts
from macft.backends.devices import Device, FastPath
from macft.backends.registry import backend_of
from macft.backends.runtime_config import RuntimeConfig
from macft.backends.self_check.runner import CACHE_TOPIC, device_key, run_checks
from macft.backends.timing import UNLIMITED_BUDGET, BatchTimer, TimedBatch
from macft.cache import recall, remember
from macft.json_types import JsonObject
from macft.models.spec import ModelSpec, spec_from_config
from macft.notices import say

CHOICES = {
    "dtype": "float16 against bfloat16",
    "unpacks_from": "quantized matmul against dequantizing first",
    "least_share": "the sharing of short prefixes",
    "fuses_gated_delta": "the fused gated delta rule against chunks",
    "groups_experts": "the grouped product against a loop over the experts",
}
"""The fields of a `Device` that are tuned, and what is timed for each."""

_CONFIG = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_hidden_layers": 1,
    "vocab_size": 256,
}
_ROW_TOKENS = 256
_ROW_COUNTS = (1, 2, 8)
_PREFIX_LENGTHS = (16, 32, 64)
_SECONDS_PER_BATCH = 0.25
# By this size, launches have stopped mattering where they ever will, and a small card has no room for more.
_MAX_EXPERTS_TOKENS = 2048
# An alternative must take under this share of the default's time, since a smaller lead may be noise.
_CLEARLY_FASTER = 0.9
# The threshold for sharing is put this far above the longest prefix that lost time.
_PREFIX_MARGIN = 1.5


def choices_of(device: Device) -> JsonObject:
    """Returns the tuned fields, for a run to store, so that it resumes with the same ones."""
    return {name: getattr(device, name) for name in CHOICES}


def autotune(device: Device, spec: ModelSpec, bits: int | None, *, may_change_dtype: bool) -> Device:
    """Returns the device with the fastest choices. Only what this model can use is timed."""
    if device.kind == "cpu":
        return device
    family = spec.family
    is_apple_bfloat16 = device.kind in ("gpu", "mps") and device.dtype == "bfloat16"
    if may_change_dtype and is_apple_bfloat16 and family.verified and not family.overflows_float16:
        device = _tune(device, "dtype", _faster_dtype)
    if bits and backend_of(device).quantized_matmul is FastPath.QUANTIZED_MATMUL:
        device = _tune(device, "unpacks_from", _tokens_that_repay_dequantizing)
    if not family.is_encoder:
        device = _tune(device, "least_share", _prefix_share_that_repays)
    gated_delta_timer = backend_of(device).gated_delta_timer(spec)
    if gated_delta_timer:
        device = _tune(device, "fuses_gated_delta", partial(_fused_call_repays, gated_delta_timer))
    return device


def autotune_experts(device: Device, spec: ModelSpec, bits: int | None, *, step_tokens: int, lora_rank: int) -> Device:
    """Returns the device with the faster way through this model's experts. `lora_rank` is 0 if they have no LoRA."""
    suited = device.suited_to(spec)
    if not suited.uses(FastPath.GROUPED_EXPERTS):
        return device
    # Rounded up to a power of two, so that runs on similar data share a timing.
    tokens = min(_MAX_EXPERTS_TOKENS, 1 << (step_tokens - 1).bit_length())
    shapes = next(tuple(block.experts.values()) for block in spec.blocks if block.experts)
    layer = TimedExperts(shapes, tokens * max(1, spec.experts_per_token), bits, lora_rank)
    timer = backend_of(device).experts_timer(layer)

    # Nothing is cached for a kernel that fails its check, so that it is timed once the cause is mended.
    checked, _ = run_checks(suited, compiles=False, cuda_graphs=False, streams=False, use_cache=True)
    if timer is None or not checked.uses(FastPath.GROUPED_EXPERTS):
        return device
    tuned = _tune(checked, "groups_experts", partial(_grouped_product_repays, timer), layer, sorted(checked.failed))
    return replace(device, groups_experts=tuned.groups_experts)


def _tune(device: Device, field: str, measure: Callable[[Device], object], *depends_on: object) -> Device:
    """Sets one field from the cache, or else by measuring. If there is no room to measure, the default stays.

    `depends_on` is what the result depends on besides the device, as JSON values.
    """
    key = [field, device_key(device), *depends_on]
    cached = recall(CACHE_TOPIC, key)
    if cached is None:
        say(f"Timing {CHOICES[field]} on {device.description}. This is done once.")
        try:
            checked, _ = run_checks(device, compiles=False, cuda_graphs=False, streams=False, use_cache=True)
            cached = {"value": measure(replace(checked, budget=UNLIMITED_BUDGET))}
        except (RuntimeError, MemoryError) as error:
            if not backend_of(device).is_out_of_memory(error):
                raise
            return device
        remember(CACHE_TOPIC, key, cached)
    return replace(device, **{field: cached["value"]})


def _faster_dtype(device: Device) -> str:
    """An M1 or M2 only emulates bfloat16, so float16 may be faster there."""
    in_float16 = replace(device, dtype="float16")
    in_float16, results = run_checks(in_float16, compiles=False, cuda_graphs=False, use_cache=True)
    if not all(result.passed for result in results):
        return device.dtype
    batches = [TimedBatch(2, 0, _ROW_TOKENS, _ROW_TOKENS)]
    (bfloat16_seconds,) = _seconds(device, None, batches)
    (float16_seconds,) = _seconds(in_float16, None, batches)
    if float16_seconds < _CLEARLY_FASTER * bfloat16_seconds:
        return in_float16.dtype
    return device.dtype


def _tokens_that_repay_dequantizing(device: Device) -> int | None:
    """Finds the fewest tokens from which on dequantizing a matrix first is faster than the quantized matmul."""
    if not device.uses(FastPath.QUANTIZED_MATMUL):
        return None
    batches = [TimedBatch(rows, 0, _ROW_TOKENS, _ROW_TOKENS) for rows in _ROW_COUNTS]
    quantized = _seconds(replace(device, unpacks_from=None), 4, batches)
    dequantized = _seconds(replace(device, unpacks_from=1), 4, batches)
    threshold = None
    for index in reversed(range(len(batches))):
        if dequantized[index] >= _CLEARLY_FASTER * quantized[index]:
            break
        threshold = _ROW_TOKENS * _ROW_COUNTS[index]
    return threshold


def _prefix_share_that_repays(device: Device) -> float:
    """A shared prefix's keys must be gathered for each row, which can cost more than a short prefix saves."""
    rows = _ROW_COUNTS[-1]
    batches = [TimedBatch(rows, prefix, _ROW_TOKENS - prefix, _ROW_TOKENS // 2) for prefix in _PREFIX_LENGTHS]
    shared = _seconds(replace(device, least_share=0.0), None, batches)
    unshared = _seconds(replace(device, least_share=1.0), None, batches)
    losing_prefixes = [
        prefix for index, prefix in enumerate(_PREFIX_LENGTHS) if unshared[index] < _CLEARLY_FASTER * shared[index]
    ]
    if not losing_prefixes:
        return device.least_share
    # All rows but one save the prefix.
    return _PREFIX_MARGIN * max(losing_prefixes) / _ROW_TOKENS * (rows - 1) / rows


def _fused_call_repays(timer: Callable[[Device], float], device: Device) -> bool:
    if not device.uses(FastPath.FUSED_GATED_DELTA):
        return device.fuses_gated_delta
    chunked_seconds = timer(replace(device, fuses_gated_delta=False))
    return chunked_seconds >= _CLEARLY_FASTER * timer(device)


def _grouped_product_repays(timer: Callable[[Device], float], device: Device) -> bool:
    in_turn_seconds = timer(replace(device, groups_experts=False))
    return in_turn_seconds >= _CLEARLY_FASTER * timer(device)


def _seconds(device: Device, bits: int | None, batches: list[TimedBatch]) -> list[float]:
    runtime = RuntimeConfig(async_eval=True)
    with closing(BatchTimer(spec_from_config(_CONFIG), device, bits, runtime)) as timer:
        return [timer.time(batch, _SECONDS_PER_BATCH).seconds for batch in batches]
