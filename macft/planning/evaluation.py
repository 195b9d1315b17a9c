"""Sizes a run's micro-batches that need no gradient: validation's, and those of a reference model.

Training holds every block's activations, and these passes only one block's. So they can take more tokens in the same
memory, and then read the weights, and compute a shared prefix, less often.
"""

from macft.planning.memory import forward_bytes
from macft.planning.planner import Plan

# The sizes to try, as multiples of training's largest micro-batch.
_MULTIPLES = (8, 4, 2)
# These micro-batches are not simulated, and their rows may be longer than training's or have more targets.
_SHARE_OF_TRAININGS_MEMORY = 0.75


def max_eval_tokens(plan: Plan) -> int:
    """Returns the most distinct tokens in a micro-batch with no gradient, for a peak that stays within the plan."""
    if not _reuses_trainings_memory(plan):
        return plan.largest_tokens
    room = _SHARE_OF_TRAININGS_MEMORY * plan.footprint.temporary
    for multiple in _MULTIPLES:
        shapes = [shape.repeated(multiple) for shape in plan.shapes]
        if all(forward_bytes(plan.workload, plan.device, plan.runtime, shape) <= room for shape in shapes):
            return multiple * plan.largest_tokens
    return plan.largest_tokens


def _reuses_trainings_memory(plan: Plan) -> bool:
    """Tells whether a pass holds one block's arrays for one micro-batch, in the memory that a step has freed."""
    runtime = plan.runtime
    workload = plan.workload
    if runtime.async_eval:  # MLX then allocates for all the blocks that it has queued.
        return False
    if runtime.cuda_graphs:  # Their pool lends nothing.
        return False
    if runtime.stream or workload.is_pipeline_parallel:  # Micro-batches then go in groups.
        return False
    return workload.image_work is None
