"""Planning pipeline parallelism: which blocks each rank gets, and the settings that all ranks must share."""

from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from macft.backends.devices import Device
from macft.backends.placement import head_bytes, matrix_bytes
from macft.backends.process_group import ProcessGroup, all_gather
from macft.errors import MacftError
from macft.models.configs import setting
from macft.models.families.config_shapes import layer_kind
from macft.models.spec import ModelSpec
from macft.planning.memory import BYTES_PER_TRAINED_PARAMETER, MIB
from macft.planning.planner import Plan, make_plan
from macft.planning.workload import Stage, Workload
from macft.recipe import Machine

_DTYPES = ("float32", "float16", "bfloat16")


def plan_stage(workload: Workload, device: Device, machine: Machine, group: ProcessGroup) -> Plan:
    """Returns this rank's plan. Every rank must call it, since they agree on the micro-batches and their groups."""
    reason = why_not_pipeline(workload.spec, group.size)
    if reason:
        raise MacftError(f"machine.split cannot be layers: {reason}. Use machine.split=data, which can stream.")
    device, budgets = _agree_on_devices(workload, device.suited_to(workload.spec), group)
    layers = partition_layers(workload, device, budgets)[group.rank]
    workload = replace(workload, stage=Stage(layers, group.rank, group.size))

    # Each rank plans alone, and then all take the smallest sizes that any of them chose.
    alone = make_plan(workload, device, machine).runtime
    choices = all_gather(group, alone.micro_batch_tokens, alone.group_tokens, alone.stream)
    micro_batch_sizes, group_sizes, stream_counts = choices.T
    # A rank that streams nothing has no group size of its own.
    group_tokens = min(group_sizes[stream_counts > 0].tolist(), default=0)
    machine = machine.model_copy(update={"micro_batch_tokens": int(micro_batch_sizes.min())})

    plan = make_plan(workload, device, machine, group_tokens)
    all_fit = all_gather(group, plan.fits).all()
    if not all_fit and group_tokens:
        return make_plan(workload, device, machine, group_tokens=0)
    return plan


def _agree_on_devices(workload: Workload, device: Device, group: ProcessGroup) -> tuple[Device, list[int]]:
    """Returns this device, set to lay micro-batches out as all ranks can, and each rank's budget in MiB."""
    budget = max(1, (device.budget - workload.process_bytes) // MIB)
    dtype = _DTYPES.index(device.dtype)
    gathered = all_gather(group, budget, dtype, device.takes_varlen(workload.spec), device.kind == "cpu")
    budgets, dtypes, takes_varlen, is_cpu = gathered.T
    if (dtypes != dtype).any():
        raise MacftError("The ranks of a split model must compute alike. Give them all machine.dtype=float16.")
    if not takes_varlen.all():
        device = replace(device, has_flash_attention=False)
    return replace(device, has_mixed_ranks=len(set(is_cpu)) > 1), budgets.tolist()


def why_not_pipeline(spec: ModelSpec, ranks: int) -> str | None:
    """Returns the reason why this model cannot be split by layers over this many ranks, if there is one."""
    if not spec.family.verified:
        return f"the family {spec.model_type} is not verified, and its blocks may hand each other anything"
    max_stages = last_stage_start(spec) + 1
    if ranks > max_stages:
        return f"this model can be cut into at most {max_stages} parts, and there are {ranks} ranks"
    return None


def partition_layers(workload: Workload, device: Device, budgets: list[int]) -> list[range]:
    """Gives each rank at least one block, in proportion to its budget. The last has the lm_head too, and so fewer."""
    spec = workload.spec
    first_trained = spec.num_hidden_layers - workload.trained_layer_count
    adapter_bytes = BYTES_PER_TRAINED_PARAMETER * workload.trained_parameters // workload.trained_layer_count
    sizes = []
    for layer in range(spec.num_hidden_layers):
        size = matrix_bytes(spec, layer, workload.bits, device)
        if layer >= first_trained:
            size += adapter_bytes
        sizes.append(size)
    bytes_below = np.cumsum([0, *sizes])
    total = bytes_below[-1]
    if workload.has_lm_head:
        total += head_bytes(spec, device)

    starts = [0]
    for rank, budget_below in enumerate(accumulate(budgets[:-1]), start=1):
        ideal = int(np.abs(bytes_below - total * budget_below / sum(budgets)).argmin())
        earliest = starts[-1] + 1
        later_ranks = len(budgets) - 1 - rank
        latest = last_stage_start(spec) - later_ranks
        starts.append(min(max(ideal, earliest), latest))
    return [range(start, stop) for start, stop in pairwise([*starts, spec.num_hidden_layers])]


def last_stage_start(spec: ModelSpec) -> int:
    """Returns the last block at which a stage may start. Blocks that reuse keys stay with the block that made them."""
    config = spec.config
    first_sharing = spec.num_hidden_layers - setting(config, "num_kv_shared_layers", default=0)
    # A sharing block takes its keys and values from the last block of its own kind before the sharing begins.
    last_of_kind = {layer_kind(config, layer): layer for layer in range(first_sharing)}
    cut = spec.num_hidden_layers - 1
    for layer in range(first_sharing, spec.num_hidden_layers):
        cut = min(cut, last_of_kind.get(layer_kind(config, layer), 0))
    return cut
