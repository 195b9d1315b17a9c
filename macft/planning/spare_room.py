"""Ways to spend the memory that a plan leaves on speed."""

import math
from dataclasses import replace

from macft.backends import host_memory
from macft.backends.protocol import Execution
from macft.planning.memory import Footprint, footprint, mlx_unpacked_bytes
from macft.planning.planner import Plan, buffer_cache_bytes
from macft.planning.stages import last_cut


def with_spare_room_used(plan: Plan, *, repeats_examples: bool) -> Plan:
    plan = with_kept_outputs(plan) if repeats_examples else plan
    return with_kept_attention(with_queued_steps(with_unpacking(with_reused_heap(plan))))


def with_kept_outputs(plan: Plan) -> Plan:
    """For a run on one rank that meets its examples again. They are held in the host's memory, in float32."""
    work, device, execution, architecture = plan.work, plan.device, plan.execution, plan.work.architecture
    frozen, family = architecture.num_layers - work.trained_layers, architecture.family
    can_cut = family.verified and family.flat and architecture.streams == 1 and 0 < frozen <= last_cut(architecture)
    if not can_cut or execution.stream or execution.graphs:
        return plan
    size = 4 * architecture.hidden_size * int(work.examples.lengths.sum())
    spare = device.budget - plan.footprint.total
    if size > min(host_memory.available(), math.inf if device.kind == "cuda" else spare) / 2:
        return plan
    execution = replace(execution, keeps_outputs=True)
    if device.counts_the_process:
        execution = replace(execution, trim_above=execution.trim_above and execution.trim_above + size)
        return replace(plan, execution=execution, footprint=replace(plan.footprint, slack=plan.footprint.slack + size))
    if device.kind != "cuda":  # The same memory holds them, though the device's allocator does not count them.
        device = replace(device, budget=device.budget - size)
        execution = replace(execution, cache_bytes=buffer_cache_bytes(device, plan.footprint, execution.cache_bytes))
    return replace(plan, execution=execution, device=device)


def with_reused_heap(plan: Plan) -> Plan:
    """The holes that the plan allows for in a CPU's heap are left open, and not closed at once."""
    execution, planned = plan.execution, plan.footprint
    has_room = planned.total + planned.activations + planned.loss <= plan.device.budget
    if not execution.trim_above or not has_room or execution.stream or execution.recompute:
        return plan
    return replace(plan, execution=replace(execution, reuses_heap=True, trim_above=planned.total))


def with_unpacking(plan: Plan) -> Plan:
    """A GPU that would rather unpack its matrices before it multiplies does so only if there is room."""
    if plan.device.unpacks_from is None:
        return plan
    size = max(mlx_unpacked_bytes(sizes, plan.device) for sizes in plan.work.blocks[0])
    if plan.footprint.total + 2 * size > plan.device.budget:
        return replace(plan, device=replace(plan.device, unpacks_from=None))
    planned = replace(plan.footprint, activations=plan.footprint.activations + size)
    return _grown(plan, plan.execution, planned)


def with_queued_steps(plan: Plan) -> Plan:
    """MLX allocates as it queues, and frees only as the work is done. So a queued step may hold its arrays twice."""
    passing = plan.footprint.activations + plan.footprint.loss
    has_room = plan.footprint.total + passing <= plan.device.budget
    if plan.device.kind != "gpu" or not has_room or plan.execution.stream or plan.execution.recompute:
        return plan
    planned = replace(plan.footprint, slack=plan.footprint.slack + passing)
    return _grown(plan, replace(plan.execution, queues=True), planned)


def with_kept_attention(plan: Plan) -> Plan:
    """Where MLX holds a block's attention weights anyway, it holds every block's, and computes them only once."""
    work, device, execution, family = plan.work, plan.device, plan.execution, plan.work.architecture.family
    # A sink's gradient needs the scores themselves.
    can_keep = device.backend == "mlx" and family.flat and not family.is_encoder and not family.has_sinks
    if not can_keep or execution.stream or execution.recompute or not any(shape.scores for shape in plan.shapes):
        return plan
    keeping = replace(execution, keeps_attention=True)
    before, after = (
        max(footprint(work, device, own, shape).total for shape in plan.shapes) for own in (execution, keeping)
    )
    size = (after - before) * (2 if execution.queues else 1)
    planned = replace(plan.footprint, activations=plan.footprint.activations + size)
    if planned.total > device.budget:
        return plan
    return _grown(plan, replace(keeping, cache_bytes=execution.cache_bytes + size), planned)


def _grown(plan: Plan, execution: Execution, planned: Footprint) -> Plan:
    cache_bytes = buffer_cache_bytes(plan.device, planned, execution.cache_bytes)
    return replace(plan, execution=replace(execution, cache_bytes=cache_bytes), footprint=planned)
