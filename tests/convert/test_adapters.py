"""Adapters between PEFT and mlx-lm, each run in its stock library."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch

import macft
from macft.models.spec import read_spec
from tests.support import oracle, runs, samples
from tests.support.machines import needs_mlx
from tests.support.tiny import DECODERS, PLAIN_DECODERS, as_mlx_lm_runs_it

TOKENS = np.arange(5, 16)  # Within the sliding windows, which mlx-lm ignores.
MIXED = {
    "use_rslora": True,
    "rank_pattern": {"o_proj|dense": 2, r"1\.mlp\..*": 7},
    "alpha_pattern": {r"mlp\.(down_proj|fc2)": 3},
}


def made_by_peft(base, folder, dtype=torch.float32, **config):
    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False} | config
    peft.get_peft_model(oracle.stock_model(base), peft.LoraConfig(**settings)).to(dtype).save_pretrained(folder)
    return folder


def in_peft(base, adapter):
    return oracle.stock_logits(oracle.stock_model(base, adapter).float(), TOKENS).detach().numpy()


def in_mlx_lm(base, adapter):
    import mlx.core as mx
    from mlx_lm import load
    from mlx_lm.models.cache import make_prompt_cache

    if not Path("for-mlx-lm").exists():  # It cannot read some bases as transformers saves them.
        macft.export(base, to="mlx", out="for-mlx-lm")
    model, _ = load("for-mlx-lm", adapter_path=str(adapter))
    return np.array(model(mx.array(TOKENS[None]), cache=make_prompt_cache(model))[0])


@pytest.mark.slow_except("llama-plain")
@needs_mlx
@pytest.mark.parametrize("config", [{}, MIXED], ids=["plain", "rslora and mixed ranks"])
@pytest.mark.parametrize("family", PLAIN_DECODERS)
def test_peft_to_mlx_lm_and_back(family, config, tiny_model, tmp_path):
    base = tiny_model(family)
    expected = in_peft(base, made_by_peft(base, tmp_path / "peft", **config))
    assert macft.export("peft", to="mlx-adapter", out="mlx").check["max_gap"] < 1e-4
    (tmp_path / "mlx" / "macft.json").unlink()
    assert macft.export("mlx", to="peft", out="back").check["library"] == "peft"
    np.testing.assert_allclose(in_mlx_lm(base, "mlx"), expected, atol=1e-4)
    np.testing.assert_allclose(in_peft(base, "back"), expected, atol=1e-4)
    assert abs(expected - in_peft(base, None)).max() > 0.1


@pytest.mark.slow
@needs_mlx
@pytest.mark.parametrize("family", [family for family in DECODERS if family not in PLAIN_DECODERS])
def test_an_adapter_with_experts_goes_to_mlx_lm_and_back(family, tiny_model, tmp_path):
    base = tiny_model(family, **as_mlx_lm_runs_it(family))
    source = oracle.random_source(base, experts=oracle.has_experts(base))
    expected = in_peft(base, oracle.saved(source, tmp_path / "peft"))
    assert macft.export("peft", to="mlx-adapter", out="mlx").check["max_gap"] < 1e-4
    (tmp_path / "mlx" / "macft.json").unlink()
    assert macft.export("mlx", to="peft", out="back").check["library"] == "peft"
    np.testing.assert_allclose(in_mlx_lm(base, "mlx"), expected, atol=1e-4)
    np.testing.assert_allclose(in_peft(base, "back"), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "targets", [["experts.down_proj"], ["experts.gate_up_proj"], ["experts.gate_up_proj", "experts.down_proj"]]
)
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_experts_that_peft_adapted(family, targets, tiny_model, tmp_path):
    base = tiny_model(family)
    made_by_peft(base, tmp_path / "peft", target_modules=["q_proj"], target_parameters=targets)
    macft.export("peft", to="hf", out="merged")
    np.testing.assert_allclose(in_peft("merged", None), in_peft(base, "peft"), atol=2e-4)


@pytest.mark.slow
def test_an_adapted_vision_tower_is_ignored_only_if_it_was_not_trained(tiny_model, tmp_path):
    base = tiny_model("gemma3")
    made_by_peft(base, tmp_path / "idle", init_lora_weights=True)
    made_by_peft(base, tmp_path / "trained")
    assert macft.export("idle", to="peft", out="again").check["passed"]
    assert runs.macft_cli("export", "trained", "--to", "peft", "--out", "other").refused("vision_tower")


@pytest.mark.slow
@needs_mlx
@pytest.mark.parametrize("seed", range(4))
def test_any_ranks_layers_and_float_type(seed, llama, tmp_path):
    random = np.random.default_rng(seed)
    modules = [f"layers.{layer}.{path}" for layer in range(2) for path in read_spec(llama).blocks[0].linears]
    chosen = random.choice(modules, random.integers(1, 8), replace=False).tolist()
    ranks = {module: int(random.integers(1, 20)) for module in chosen}
    alphas = {module: int(random.integers(1, 20)) for module in chosen}
    dtype = torch.bfloat16 if seed % 2 else torch.float16
    made_by_peft(llama, tmp_path / "peft", dtype, target_modules=chosen, rank_pattern=ranks, alpha_pattern=alphas)
    macft.export("peft", to="mlx-adapter", out="mlx")
    macft.export("peft", to="peft", out="again")
    np.testing.assert_allclose(in_mlx_lm(llama, "mlx"), in_peft(llama, "peft"), atol=2e-4)
    np.testing.assert_allclose(in_peft(llama, "again"), in_peft(llama, "peft"), atol=2e-4)


@pytest.mark.slow
@needs_mlx
def test_an_adapter_that_mlx_lm_trained_loads_in_peft_and_trains_on(llama, train, chats, tmp_path):
    from tests.support.machines import MLX, TORCH

    macft.export(llama, to="mlx", out="base")
    (tmp_path / "data").mkdir()
    for split in ("train", "valid"):
        samples.write_rows(tmp_path / "data" / f"{split}.jsonl", samples.chats(4))
    flags = "--model base --train --data data --iters 4 --batch-size 2 --num-layers 1 --learning-rate 1e-3"
    subprocess.run(
        [sys.executable, "-m", "mlx_lm", "lora", *flags.split()],
        check=True,
        capture_output=True,
        env=os.environ | {"MLX_DISABLE_COMPILE": "1"},
    )
    macft.export("adapters", to="peft", out="peft")
    assert json.loads((tmp_path / "peft" / "adapter_config.json").read_text())["lora_alpha"] == 160
    np.testing.assert_allclose(in_peft("base", "peft"), in_mlx_lm(tmp_path / "base", "adapters"), atol=1e-4)

    loss = macft.load("adapters").evaluate(chats)["loss"]
    assert loss < macft.load(llama).evaluate(chats)["loss"] - 0.01
    for machine, init in ((TORCH, "adapters"), (MLX, "peft")):
        run = train(machine, lora__init=init, lora__rank=8, data__valid="none", train__batch_size=24, train__steps=1)
        assert runs.losses_of(run)[0] == pytest.approx(loss, rel=1e-5)


def test_a_classifier_that_peft_made_predicts_the_same(tiny_model, tmp_path):
    base = tiny_model("distilbert")
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"], init_lora_weights=False)
    stock = peft.get_peft_model(oracle.stock_model(base, labels="abc"), config).eval()
    stock.save_pretrained(tmp_path / "peft")
    model = macft.load("peft")
    tokens = model._session.source.model.tokenizer.library("ocean tides").input_ids
    expected = oracle.stock_logits(stock, tokens).softmax(-1).tolist()
    assert list(model.predict("ocean tides")[0]["scores"].values()) == pytest.approx(expected, abs=1e-5)
    assert runs.macft_cli("export", "peft", "--to", "mlx-adapter", "--out", "mlx").refused("no classifier head")
