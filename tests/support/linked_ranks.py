"""One of three ranks, which joins the others in several set-ups and prints what came of each as JSON.

gloo stands in for NCCL, and numbers for the cards. The code that chooses a link and sends over it is the real one.
"""

import json
import os
from unittest.mock import patch

import torch

from macft.backends.devices import Device
from macft.backends.torch import process_group
from macft.backends.torch.process_group import Link, TorchProcessGroup
from macft.runtime.pipeline import Pipeline
from tests.support.stages import Doubling

RANK = int(os.environ["RANK"])
CPU = Device("torch", "cpu", "bfloat16", 1 << 30, "the CPU")
GROUPS = 5


def outcome(cards):
    with patch.object(process_group, "_card_id", lambda _: cards[RANK]):
        group = TorchProcessGroup(CPU)
    stage = Doubling(group.link)
    build_groups = [lambda n=n: [torch.full((1, n + 1), n, dtype=torch.bfloat16)] * 2 for n in range(GROUPS)]
    Pipeline(stage, group, lambda: None, lambda _: True).train(build_groups, 1.0)
    total = torch.ones(3)
    group.link.all_reduce_in_place(total)
    return {
        "uses_nccl": group.link is not group._host_link,
        "ranks_on_this_device": group.ranks_on_this_device,
        "grads": [float(grad[0, 0]) for grad in stage.grads],
        "dtypes": sorted({str(grad.dtype) for grad in stage.grads}),
        "total": total.tolist(),
    }


def corrupting(link, operation, tensors, peer, start=Link._start):
    """On the last rank, it changes the self-check's values on their way out."""
    if RANK == 2 and operation is torch.distributed.isend and tensors[0].numel() == process_group._CHECKED_VALUES:
        tensors[0][-1] = 0
    return start(link, operation, tensors, peer)


process_group._CARD_BACKEND = "gloo"
outcomes = {"a card each": outcome([7, 8, 9]), "a shared card": outcome([7, 8, 7]), "a CPU": outcome([7, 0, 9])}
with patch.object(Link, "_start", corrupting):
    outcomes["a faulty link"] = outcome([7, 8, 9])
print(json.dumps(outcomes))
