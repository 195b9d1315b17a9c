"""Models and adapters that cannot be used correctly are refused by name."""

import os
import shutil

import huggingface_hub
import numpy as np
import pytest

import macft
from macft.models.weights.tensor_files import read_tensors, write_tensors
from tests.support import oracle, runs
from tests.support.damage import edit_json


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "t5"}, "family t5 is not supported"),
        ({"hidden_act": "unheard-of"}, "unheard-of"),
        ({"num_hidden_layers": 3}, "lacks the tensors of model.layers.2"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized with gptq"),
        ({"quantization": {"bits": 7, "group_size": 64}}, "7-bit"),
        ({"intermediate_size": 64}, "its config says"),
    ],
)
def test_unsupported_models(changes, named, llama, tmp_path):
    edit_json(shutil.copytree(llama, tmp_path / "model") / "config.json", **changes)
    assert runs.macft_cli("generate", "model", "Hello").refused(named)


def test_pickled_and_damaged_weights(llama, tmp_path):
    weights = shutil.copytree(llama, tmp_path / "model") / "model.safetensors"
    os.truncate(weights, 5000)
    assert runs.macft_cli("generate", "model", "Hello").refused("damaged")
    weights.rename(weights.with_name("pytorch_model.bin"))
    assert runs.macft_cli("generate", "model", "Hello").refused("pickled")


def test_derived_buffers_in_old_checkpoints_are_ignored(llama, tmp_path):
    weights = shutil.copytree(llama, tmp_path / "model") / "model.safetensors"
    write_tensors(
        weights, read_tensors(weights) | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(32, np.float32)}
    )
    assert macft.load("model").generate("Hello", max_tokens=5) == macft.load(llama).generate("Hello", max_tokens=5)


def test_a_gated_model_says_how_to_get_access(monkeypatch, chats):
    def refuse(*_, **__):
        raise huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    outcome = runs.macft_cli("train", "llama2-chat", f"data.train={chats}")
    assert outcome.refused("gated", "https://huggingface.co/meta-llama/Llama-2-7b-hf", "hf auth login")


@pytest.mark.parametrize(
    ("config", "rename", "named"),
    [
        ({"use_dora": True}, {}, "DoRA"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"r": 9}, {}, "has rank 4"),
        ({"task_type": "SEQ_CLS"}, {}, "without its head"),
        ({"base_model_name_or_path": "/gone/for/good"}, {}, "--base"),
        ({}, {"layers.1.mlp.up_proj": "layers.7.mlp.up_proj"}, "matches nothing"),
        ({}, {"layers.1.mlp.up_proj": "embed_tokens"}, "embed_tokens.lora_A.weight, which matches nothing"),
    ],
)
def test_adapters_are_loaded_strictly(config, rename, named, tiny_model, tmp_path):
    folder = oracle.saved(oracle.random_source(tiny_model(tie_word_embeddings=True)), tmp_path / "adapter")
    (folder / "macft.json").unlink()
    edit_json(folder / "adapter_config.json", **config)
    for old, new in rename.items():
        tensors = read_tensors(folder / "adapter_model.safetensors")
        write_tensors(
            folder / "adapter_model.safetensors", {name.replace(old, new): value for name, value in tensors.items()}
        )
    assert runs.macft_cli("export", folder, "--to", "mlx-adapter", "--out", "out").refused(named)


def test_a_pickled_adapter_is_never_opened_and_a_moved_base_can_be_named(llama, tmp_path):
    folder = oracle.saved(oracle.random_source(shutil.copytree(llama, tmp_path / "base")), tmp_path / "adapter")
    expected = macft.load(folder).generate("Hello", max_tokens=5)
    shutil.rmtree(tmp_path / "base")
    assert (
        runs.macft_cli("generate", folder, "Hello", "--max-tokens", 5, "--base", llama, "--json").json["text"]
        == expected
    )
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    assert runs.macft_cli("generate", folder, "Hello", "--base", llama).refused("pickled")


def test_a_cap_that_gemma_3s_two_classes_treat_differently_is_refused(tiny_model):
    with pytest.raises(macft.MacftError, match="final_logit_softcapping"):
        macft.load(tiny_model("gemma3", final_logit_softcapping=4.0))
