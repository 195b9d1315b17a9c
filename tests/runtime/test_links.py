"""Which link torch's ranks choose for their tensors, and what a pipeline sends over it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from macft.backends.devices import Device
from macft.backends.registry import backend_of
from macft.backends.torch.process_group import TorchProcessGroup
from tests.support import ranks, runs
from tests.support.machines import TORCH

GIB = 1 << 30


@pytest.mark.slow
def test_ranks_agree_on_nccl_only_with_a_card_each_and_a_sound_link():
    meeting = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(ranks.free_port())}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.linked_ranks"],
            env=os.environ | meeting | {"RANK": str(rank), "MACFT_RANK_TIMEOUT": "200"},
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(3)
    ]
    outputs, errors = zip(*(process.communicate() for process in processes))
    assert not any(process.returncode for process in processes), errors

    by_rank = [json.loads(output) for output in outputs]
    for outcomes in by_rank:
        assert [name for name, outcome in outcomes.items() if outcome["uses_nccl"]] == ["a card each"]
        assert all(outcome["total"] == [3, 3, 3] for outcome in outcomes.values())
        assert all(outcome["dtypes"] == ["torch.bfloat16"] for outcome in outcomes.values())
    for outcome in by_rank[0].values():
        assert outcome["grads"] == [n * 4**3 for n in range(5) for _ in range(2)]
    assert [outcomes["a shared card"]["ranks_on_this_device"] for outcomes in by_rank] == [2, 1, 2]
    assert "NCCL (it failed on rank 1)" in errors[0] and "NCCL (it changed the values" in errors[1]


@pytest.mark.parametrize(("sharers", "budget"), [(1, 18 * GIB), (2, 9 * GIB)])
def test_the_budget_leaves_out_nccls_buffers_and_other_ranks_shares(sharers, budget, monkeypatch):
    card = Device("torch", "cuda:0", "bfloat16", 20 * GIB, "a card")
    with_buffers = Device("torch", "cuda:0", "bfloat16", 18 * GIB, "a card")
    monkeypatch.setattr("macft.backends.torch.device.probe", lambda _: with_buffers)
    group = object.__new__(TorchProcessGroup)
    group.ranks_on_this_device = sharers
    assert backend_of(card).budget_among_ranks(card, group) == budget


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two CUDA devices")
@pytest.mark.parametrize("device", ["cuda", "cuda:0"], ids=["over NCCL", "on one card"])
def test_a_model_split_over_cards_gives_the_cpus_run(device, train, llama, chats, tmp_path):
    settings = {"model": llama, "data__train": chats, "data__valid": 0.2, "lora__rank": 4, "train__steps": 6}
    settings |= {"train__batch_size": 4, "train__learning_rate": 3e-3, "machine__micro_batch_tokens": 64}
    expected = runs.losses_of(train(TORCH, **settings))
    words = ranks.as_words(settings | {"output": tmp_path / "split", "machine__split": "layers"})
    launcher = ranks.launch("torch", [*words, *runs.machine_words(TORCH | {"device": device})])
    said = "".join(filter(None, launcher.communicate()))
    assert launcher.returncode == 0 and "NCCL (" not in said, said
    np.testing.assert_allclose(runs.losses_of(tmp_path / "split"), expected, rtol=1e-3)
