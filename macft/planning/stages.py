"""Sharing a model's blocks out among ranks, in proportion to their budgets."""

from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from macft.backends.devices import Device
from macft.backends.placement import head_bytes, matrix_bytes
from macft.backends.process_group import ProcessGroup, all_gather
from macft.errors import MacftError
from macft.models.architecture import Architecture
from macft.models.configs import setting
from macft.models.families.config_shapes import layer_kind
from macft.planning.memory import MIB
from macft.planning.planner import Plan, make_plan
from macft.planning.workload import Stage, Workload
from macft.recipe import Machine


def why_not_split(architecture: Architecture, ranks: int) -> str | None:
    if not architecture.family.verified:
        return f"the family {architecture.model_type} is not verified, and its blocks may hand each other anything"
    most = last_cut(architecture) + 1
    return f"this model can be cut into at most {most} parts, and there are {ranks} ranks" if ranks > most else None


def share_layers(work: Workload, device: Device, budgets: list[int]) -> list[range]:
    """Each rank gets at least one block. The last also has the output head, and so fewer."""
    architecture, count = work.architecture, work.architecture.num_layers
    first, adapter = count - work.trained_layers, 16 * work.trained_parameters // work.trained_layers
    sizes = [matrix_bytes(architecture, i, work.bits, device) + adapter * (i >= first) for i in range(count)]
    head = head_bytes(architecture, device) * work.has_lm_head
    before, cuts = np.cumsum([0, *sizes]), [0]
    for number, share in enumerate(accumulate(budgets[:-1]), 1):
        nearest = int(np.abs(before - (before[-1] + head) * share / sum(budgets)).argmin())
        cuts.append(min(max(nearest, cuts[-1] + 1), last_cut(architecture) - (len(budgets) - 1 - number)))
    return [range(start, stop) for start, stop in pairwise([*cuts, count])]


def plan_stage(work: Workload, device: Device, machine: Machine, group: ProcessGroup) -> Plan:
    """This rank's. Every rank must ask, since they agree on the micro-batches and their groups."""
    if reason := why_not_split(work.architecture, group.size):
        raise MacftError(f"machine.split cannot be layers: {reason}. Use machine.split=data, which can stream.")
    device = device.suited_to(work.architecture)
    form = ["float32", "float16", "bfloat16"].index(device.dtype), device.takes_varlen(work.architecture)
    table = all_gather(group, max(1, (device.budget - work.process_bytes) // MIB), *form, device.kind == "cpu")
    if (table[:, 1] != form[0]).any():
        raise MacftError("The ranks of a split model must compute alike. Give them all machine.dtype=float16.")
    device = device if table[:, 2].all() else replace(device, has_flash_attention=False)
    device = replace(device, has_unlike_ranks=len(set(table[:, 3])) > 1)
    layers = share_layers(work, device, table[:, 0].tolist())[group.rank]
    work = replace(work, stage=Stage(layers, group.rank, group.size))
    own = make_plan(work, device, machine).runtime
    # A rank that streams nothing would have no groups, and takes the size of those that do.
    wishes = all_gather(group, own.micro_batch_tokens, own.group_tokens, own.stream)
    group_tokens = min(wishes[wishes[:, 2] > 0, 1].tolist(), default=0)
    machine = machine.model_copy(update={"micro_batch_tokens": int(wishes[:, 0].min())})
    plan = make_plan(work, device, machine, group_tokens)
    if all_gather(group, not plan.fits).any() and group_tokens:
        return make_plan(work, device, machine, 0)
    return plan


def last_cut(architecture: Architecture) -> int:
    """Blocks that share keys stay with the blocks that they take them from."""
    config, count = architecture.config, architecture.num_layers
    own = count - setting(config, "num_kv_shared_layers", default=0)
    sources = {layer_kind(config, index): index for index in range(own)}
    return min([count - 1, *(sources.get(layer_kind(config, index), 0) for index in range(own, count))])
