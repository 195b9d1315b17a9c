"""Spending a plan's headroom, the memory that it leaves unused, on speed.

If memory runs out, `fallback.leaner` turns these off first, except for `with_dequantizing`, which is set on the device.
"""

from dataclasses import replace

from macft.backends import host_memory
from macft.backends.memory_model import FLOAT32_BYTES
from macft.backends.registry import backend_of
from macft.backends.runtime_config import RuntimeConfig
from macft.planning.memory import Footprint
from macft.planning.pipeline_stages import last_stage_start
from macft.planning.planner import Plan, buffer_cache_bytes


def with_headroom_spent(plan: Plan, *, repeats_examples: bool) -> Plan:
    """Returns the plan with each speed-up that fits. `repeats_examples` says whether any example is seen twice."""
    if repeats_examples:
        plan = with_frozen_layer_cache(plan)
    plan = with_reused_heap(plan)
    plan = with_dequantizing(plan)
    return with_async_eval(plan)


def with_frozen_layer_cache(plan: Plan) -> Plan:
    """Caches the frozen lower blocks' outputs for later epochs, in host memory and in float32. For one rank only."""
    workload = plan.workload
    spec = workload.spec
    device = plan.device
    runtime = plan.runtime
    frozen_layers = spec.num_hidden_layers - workload.trained_layer_count
    has_plain_blocks = spec.family.verified and spec.family.runs_on_distinct_tokens and spec.num_residual_streams == 1
    if not has_plain_blocks or not 0 < frozen_layers <= last_stage_start(spec):
        return plan
    if runtime.stream or runtime.cuda_graphs:
        return plan

    size = FLOAT32_BYTES * spec.hidden_size * int(workload.examples.lengths.sum())
    shares_host_memory = device.kind != "cuda"
    room = host_memory.available()
    if shares_host_memory:
        room = min(room, plan.headroom)
    if size > room / 2:
        return plan

    runtime = replace(runtime, caches_frozen_outputs=True)
    if device.peak_is_resident_size:  # The cache is part of the peak.
        if runtime.malloc_trim_above:
            runtime = replace(runtime, malloc_trim_above=runtime.malloc_trim_above + size)
        planned = replace(plan.footprint, slack=plan.footprint.slack + size)
        return replace(plan, runtime=runtime, footprint=planned)
    if shares_host_memory:  # The device's allocator does not count the cache, so the budget shrinks instead.
        device = replace(device, budget=device.budget - size)
        runtime = replace(runtime, cache_bytes=buffer_cache_bytes(device, plan.footprint, runtime.cache_bytes))
    return replace(plan, runtime=runtime, device=device)


def with_reused_heap(plan: Plan) -> Plan:
    """Has torch on a CPU keep freed memory for reuse, and call `malloc_trim` only past the planned peak."""
    runtime = plan.runtime
    if not runtime.malloc_trim_above or not _temporaries_fit_twice(plan):
        return plan
    return replace(plan, runtime=replace(runtime, reuses_heap=True, malloc_trim_above=plan.footprint.total))


def with_dequantizing(plan: Plan) -> Plan:
    """Reserves room for dequantized matrices where `Device.unpacks_from` is set, or unsets it if there is none."""
    device = plan.device
    if device.unpacks_from is None:
        return plan
    memory_model = backend_of(device).memory_model
    size = max(memory_model.dequantized_bytes(block, device) for block in plan.workload.block_kinds.sizes)
    if 2 * size > plan.headroom:
        return replace(plan, device=replace(device, unpacks_from=None))
    planned = replace(plan.footprint, activations=plan.footprint.activations + size)
    return _with_footprint(plan, plan.runtime, planned)


def with_async_eval(plan: Plan) -> Plan:
    """Lets Metal queue a whole step. MLX allocates as it queues and frees as work ends, so arrays may be held twice."""
    if plan.device.kind != "gpu" or not _temporaries_fit_twice(plan):
        return plan
    planned = replace(plan.footprint, slack=plan.footprint.slack + plan.footprint.temporary)
    return _with_footprint(plan, replace(plan.runtime, async_eval=True), planned)


def _temporaries_fit_twice(plan: Plan) -> bool:
    """Tells whether the plan neither streams nor recomputes, and a step's temporary arrays would fit a second time."""
    if plan.runtime.stream or plan.runtime.recompute:
        return False
    return plan.footprint.temporary <= plan.headroom


def _with_footprint(plan: Plan, runtime: RuntimeConfig, planned: Footprint) -> Plan:
    cache_bytes = buffer_cache_bytes(plan.device, planned, runtime.cache_bytes)
    return replace(plan, runtime=replace(runtime, cache_bytes=cache_bytes), footprint=planned)
