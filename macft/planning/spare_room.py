"""Ways to spend the memory that a plan leaves on speed."""

import math
from dataclasses import replace

from macft.backends import host_memory
from macft.backends.model_runner import RuntimeConfig
from macft.planning.memory import Footprint, footprint, mlx_unpacked_bytes
from macft.planning.planner import Plan, buffer_cache_bytes
from macft.planning.stages import last_cut


def with_spare_room_used(plan: Plan, *, repeats_examples: bool) -> Plan:
    plan = with_kept_outputs(plan) if repeats_examples else plan
    return with_kept_attention(with_queued_steps(with_unpacking(with_reused_heap(plan))))


def with_kept_outputs(plan: Plan) -> Plan:
    """For a run on one rank that meets its examples again. They are held in the host's memory, in float32."""
    work, device, runtime, architecture = plan.work, plan.device, plan.runtime, plan.work.architecture
    frozen, family = architecture.num_layers - work.trained_layers, architecture.family
    can_cut = family.verified and family.flat and architecture.streams == 1 and 0 < frozen <= last_cut(architecture)
    if not can_cut or runtime.stream or runtime.graphs:
        return plan
    size = 4 * architecture.hidden_size * int(work.examples.lengths.sum())
    spare = device.budget - plan.footprint.total
    if size > min(host_memory.available(), math.inf if device.kind == "cuda" else spare) / 2:
        return plan
    runtime = replace(runtime, keeps_outputs=True)
    if device.counts_the_process:
        runtime = replace(runtime, trim_above=runtime.trim_above and runtime.trim_above + size)
        return replace(plan, runtime=runtime, footprint=replace(plan.footprint, slack=plan.footprint.slack + size))
    if device.kind != "cuda":  # The same memory holds them, though the device's allocator does not count them.
        device = replace(device, budget=device.budget - size)
        runtime = replace(runtime, cache_bytes=buffer_cache_bytes(device, plan.footprint, runtime.cache_bytes))
    return replace(plan, runtime=runtime, device=device)


def with_reused_heap(plan: Plan) -> Plan:
    """The holes that the plan allows for in a CPU's heap are left open, and not closed at once."""
    runtime, planned = plan.runtime, plan.footprint
    has_room = planned.total + planned.activations + planned.loss <= plan.device.budget
    if not runtime.trim_above or not has_room or runtime.stream or runtime.recompute:
        return plan
    return replace(plan, runtime=replace(runtime, reuses_heap=True, trim_above=planned.total))


def with_unpacking(plan: Plan) -> Plan:
    """A GPU that would rather unpack its matrices before it multiplies does so only if there is room."""
    if plan.device.unpacks_from is None:
        return plan
    size = max(mlx_unpacked_bytes(sizes, plan.device) for sizes in plan.work.blocks[0])
    if plan.footprint.total + 2 * size > plan.device.budget:
        return replace(plan, device=replace(plan.device, unpacks_from=None))
    planned = replace(plan.footprint, activations=plan.footprint.activations + size)
    return _grown(plan, plan.runtime, planned)


def with_queued_steps(plan: Plan) -> Plan:
    """MLX allocates as it queues, and frees only as the work is done. So a queued step may hold its arrays twice."""
    passing = plan.footprint.activations + plan.footprint.loss
    has_room = plan.footprint.total + passing <= plan.device.budget
    if plan.device.kind != "gpu" or not has_room or plan.runtime.stream or plan.runtime.recompute:
        return plan
    planned = replace(plan.footprint, slack=plan.footprint.slack + passing)
    return _grown(plan, replace(plan.runtime, queues=True), planned)


def with_kept_attention(plan: Plan) -> Plan:
    """Where MLX holds a block's attention weights anyway, it holds every block's, and computes them only once."""
    work, device, runtime, family = plan.work, plan.device, plan.runtime, plan.work.architecture.family
    # A sink's gradient needs the scores themselves.
    can_keep = device.backend == "mlx" and family.flat and not family.is_encoder and not family.has_sinks
    if not can_keep or runtime.stream or runtime.recompute or not any(shape.scores for shape in plan.shapes):
        return plan
    keeping = replace(runtime, keeps_attention=True)
    before, after = (
        max(footprint(work, device, own, shape).total for shape in plan.shapes) for own in (runtime, keeping)
    )
    size = (after - before) * (2 if runtime.queues else 1)
    planned = replace(plan.footprint, activations=plan.footprint.activations + size)
    if planned.total > device.budget:
        return plan
    return _grown(plan, replace(keeping, cache_bytes=runtime.cache_bytes + size), planned)


def _grown(plan: Plan, runtime: RuntimeConfig, planned: Footprint) -> Plan:
    cache_bytes = buffer_cache_bytes(plan.device, planned, runtime.cache_bytes)
    return replace(plan, runtime=replace(runtime, cache_bytes=cache_bytes), footprint=planned)
