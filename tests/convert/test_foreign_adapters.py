"""Adapters from PEFT and mlx-lm that have DoRA, or that change the embedding or the head."""

import json

import numpy as np
import peft
import pytest
import torch

import macft
from macft.adapters.source import open_source
from tests.support import oracle, tiny
from tests.support.machines import needs_mlx

TOKENS = [5, 9, 300, 7, 9, 11, 0]
PEFT = {
    "dora": {"use_dora": True},
    "embedding": {"target_modules": ["q_proj", "embed_tokens"]},
    "head": {"target_modules": ["q_proj", "lm_head"], "rank_pattern": {"lm_head": 2}},
    "both alone": {"target_modules": ["embed_tokens", "lm_head"]},
    "tokens": {"trainable_token_indices": [9, 300]},
    "copies": {"modules_to_save": ["embed_tokens", "lm_head"]},
}


def assert_gives(adapter, expected, machine):
    with oracle.Harness(open_source(str(adapter)), machine) as harness:
        np.testing.assert_allclose(harness.logits(oracle.one_example(TOKENS)), expected[:-1], atol=2e-4)


def made_by_peft(base, folder, **settings):
    torch.manual_seed(0)
    settings = {"r": 4, "target_modules": ["q_proj", "up_proj"]} | settings
    model = peft.get_peft_model(oracle.stock_model(base), peft.LoraConfig(**settings))
    for value in model.parameters():
        value.data += 0.05 * torch.randn_like(value) * value.requires_grad
    model.save_pretrained(folder)
    return oracle.stock_logits(model.eval(), TOKENS).detach().numpy()


@pytest.mark.slow_except("mlx-cpu-embedding-tied", "torch-cpu-dora-untied")
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["gemma2", "qwen2"], ids=["tied", "untied"])
@pytest.mark.parametrize("kind", PEFT)
def test_one_from_peft_gives_pefts_logits_and_goes_back(kind, family, tiny_model, machine, tmp_path):
    expected = made_by_peft(tiny_model(family), tmp_path / "theirs", **PEFT[kind])
    assert_gives(tmp_path / "theirs", expected, machine)
    if machine["backend"] != "torch":
        return
    for to in ("peft", "hf"):
        assert macft.export("theirs", to=to, out=to).check["library_gap"] < 1e-4
        assert_gives(tmp_path / to, expected, machine)


@pytest.mark.slow
@needs_mlx
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("kind", ["dora", "lora"])
def test_one_from_mlx_lm_gives_its_logits(kind, tied, tiny_model, machine, tmp_path):
    import mlx.core as mx
    from mlx.utils import tree_flatten, tree_map
    from mlx_lm.tuner.utils import linear_to_lora_layers
    from mlx_lm.utils import load_model

    macft.export(tiny_model(tie_word_embeddings=tied), to="mlx", out="base")
    model, _ = load_model(tmp_path / "base")
    keys = ["mlp.up_proj"]
    if kind == "lora":
        keys += ["model.embed_tokens", "lm_head"]
    parameters = {"rank": 4, "scale": 3.0, "dropout": 0.0, "keys": keys}
    model.freeze()
    linear_to_lora_layers(model, 1, parameters, use_dora=kind == "dora")
    model.update(tree_map(lambda value: value + 0.05 * mx.random.normal(value.shape), model.trainable_parameters()))
    folder = tmp_path / "theirs"
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), dict(tree_flatten(model.trainable_parameters())))
    config = {"model": str(tmp_path / "base"), "fine_tune_type": kind, "num_layers": 1, "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    expected = np.array(model(mx.array([TOKENS]))[0])
    assert_gives(folder, expected, machine)
    formats = ["mlx", "mlx-adapter"] if kind == "dora" else ["mlx"]
    for to in formats:
        assert macft.export(folder, to=to, out=to).check["library_gap"] < 1e-4
    macft.export(folder, to="peft", out="peft")
    assert_gives(tmp_path / "peft", expected, machine)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_training_on_from_one_keeps_its_change_to_the_embedding(llama, train, tmp_path, capsys):
    expected = made_by_peft(llama, tmp_path / "theirs", **PEFT["embedding"])
    run = train(lora__init=tmp_path / "theirs", train__learning_rate=0, train__steps=1)
    assert "not trained further" in capsys.readouterr().err
    assert_gives(run, expected, {"backend": "torch", "device": "cpu"})
    made_by_peft(llama, tmp_path / "dora", use_dora=True, **PEFT["embedding"])
    with pytest.raises(macft.MacftError, match=r"DoRA on model\.embed_tokens"):
        macft.load("dora")
    with pytest.raises(macft.MacftError, match="another base model"):
        macft.load("theirs", base=tiny.make_model(tmp_path / "other", hidden_size=64))
