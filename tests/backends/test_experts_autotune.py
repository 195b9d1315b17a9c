"""CUDA's choice between the grouped product and a loop over the experts. A CPU stands in, with planted timings."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")

from macft.backends import autotune
from macft.backends.backend import TimedExperts
from macft.backends.devices import Device, FastPath
from macft.backends.process_group import SingleProcess
from macft.backends.torch import expert_timing
from macft.backends.torch.layers import experts
from macft.models.spec import spec_from_config
from macft.recipe_files import load_recipe
from macft.training import preflight
from macft.training.setup import set_up
from tests.support import samples
from tests.support.planning import LLAMA_7B, plan

T4 = Device("torch", "cuda:0", "float16", 15 << 30, "Tesla T4")
MIXTRAL = spec_from_config({"model_type": "mixtral", "num_hidden_layers": 1})
NEW_RUN = SimpleNamespace(record={})


@pytest.fixture
def card(monkeypatch, tmp_path):
    """The loop takes `in_turn` seconds and the grouped product 1. The paths in `failed` fail their self-checks."""
    card = SimpleNamespace(in_turn=0.3, failed=frozenset(), timed=[])

    def experts_seconds(layer, device):
        card.timed.append(layer)
        return 1 if device.uses(FastPath.GROUPED_EXPERTS) else card.in_turn

    monkeypatch.setenv("MACFT_CACHE", str(tmp_path / "timed"))
    monkeypatch.setattr(expert_timing, "experts_seconds", experts_seconds)
    monkeypatch.setattr(autotune, "run_checks", lambda device, **_: (replace(device, failed=card.failed), []))
    monkeypatch.setattr(autotune, "_prefix_share_that_repays", lambda device: device.least_share)
    monkeypatch.setattr(preflight, "self_checked", lambda device, **_: device)
    return card


def tuned(spec=MIXTRAL, step_tokens=5000):
    return autotune.autotune_experts(T4, spec, 4, step_tokens=step_tokens, lora_rank=0)


@pytest.mark.parametrize(("in_turn", "is_grouped"), [(0.3, False), (0.95, True), (5, True)])
def test_the_loop_is_taken_only_if_it_is_clearly_faster(card, in_turn, is_grouped):
    card.in_turn = in_turn
    assert tuned() == replace(T4, groups_experts=is_grouped)
    assert tuned().suited_to(MIXTRAL).uses(FastPath.GROUPED_EXPERTS) == is_grouped
    (layer,) = set(card.timed)
    assert len(card.timed) == 2, "each way is timed once"
    assert sorted(layer.shapes) == [(8, 4096, 14336), (8, 14336, 4096), (8, 14336, 4096)]
    assert layer.routed_tokens == 2 * 2048


def test_one_timing_does_not_decide_for_another_shape(card):
    assert not tuned().groups_experts
    card.in_turn = 5
    assert tuned(spec_from_config({"model_type": "qwen3_moe", "num_hidden_layers": 1})).groups_experts
    assert tuned(step_tokens=100).groups_experts
    assert not tuned(step_tokens=3000).groups_experts


def test_nothing_is_timed_without_experts_or_while_their_kernel_fails(card):
    assert tuned(spec_from_config(LLAMA_7B)) == T4
    card.failed = frozenset({FastPath.GROUPED_EXPERTS})
    assert tuned() == T4
    assert not card.timed
    card.failed = frozenset()
    assert not tuned().groups_experts


@pytest.mark.slow
def test_a_runs_plan_follows_the_choice(card, tiny_model, chats):
    settings = {"model": tiny_model("qwen3_moe"), "data.train": chats, "lora.experts": True, "lora.rank": 64}
    setup = set_up(load_recipe(settings))
    device = preflight.autotuned_device(setup, T4, NEW_RUN, SingleProcess())
    assert card.timed[0].lora_rank == 64

    def planned(device):
        return preflight.checked_plan(setup.recipe, setup, device, SingleProcess())

    in_turn = planned(device)
    assert autotune.choices_of(in_turn.device)["groups_experts"] is False
    assert in_turn.footprint.total > planned(T4).footprint.total


def test_the_loop_gives_way_to_fitting(card):
    def plan_that_fits_only_grouped(device, _):
        runtime = SimpleNamespace(compile=False, cuda_graphs=False, stream=0)
        return SimpleNamespace(device=device, fits=device.groups_experts, runtime=runtime)

    setup = SimpleNamespace(plan=plan_that_fits_only_grouped)
    assert preflight.checked_plan(None, setup, tuned(), SingleProcess()).device == T4


@pytest.mark.parametrize(("bits", "lora_rank"), [(None, 0), (4, 8), (3, 0)])
def test_few_experts_are_timed_each_with_its_true_share_of_tokens(bits, lora_rank, monkeypatch):
    calls = []
    multiply = experts.ExpertMatmul.apply

    def counting(x, get_matrices, counts):
        calls.append((len(counts), len(x)))
        return multiply(x, get_matrices, counts)

    monkeypatch.setattr(experts.ExpertMatmul, "apply", counting)
    monkeypatch.setattr(expert_timing, "_MAX_WEIGHTS", 2 * 64 * 128)
    layer = TimedExperts(((32, 64, 128), (32, 128, 64)), routed_tokens=320, bits=bits, lora_rank=lora_rank)
    cpu = Device("torch", "cpu", "float32", 0, "the CPU")
    assert expert_timing.experts_seconds(layer, cpu) > 0
    assert set(calls) == {(2, 20)}


@pytest.mark.slow
def test_the_plan_does_not_count_on_compiling_experts(tmp_path):
    """torch leaves such blocks uncompiled, and they then save more arrays."""

    def memory(compiles):
        words = ["quantize=4", "machine.recompute=false", f"machine.compile={compiles}", "--hardware", "h100"]
        return plan(tmp_path, {"model_type": "mixtral"}, samples.chats(), *words).json["memory"]

    assert memory("true")["activations"] == memory("false")["activations"]
