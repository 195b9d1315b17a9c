"""For every verified family, a step is the same however it is run, and close to it in fewer bits."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch

import macft
from macft.adapters.source import open_source
from macft.data.examples import sparse_labels
from macft.models.weights.tensor_files import read_tensors, write_tensors
from macft.tasks.classify import SingleLabel
from macft.tasks.sft import Supervised
from tests.support import oracle, runs, samples
from tests.support.families import EVERY, KINDS, with_experts
from tests.support.machines import MLX, TORCH, needs_mlx
from tests.support.tiny import DECODERS, ENCODERS, PLAIN_DECODERS

LONG = {"lengths": (150, 9, 100, 140), "shared": 70}  # Past a chunk of a recurrence, and with a long shared prefix.


def stock_gradient(folder, source, examples, tmp_path, bits=None):
    stock = oracle.stock_model(folder, oracle.saved(source, tmp_path / "adapter"), bits=bits)
    loss = oracle.stock_loss(stock, examples)
    loss.backward()
    return loss.item(), oracle.stock_gradients(stock)


@pytest.mark.slow_except("gpt_oss")
@pytest.mark.parametrize("family", EVERY)
def test_any_split_sharing_and_recomputing_gives_pefts_gradient(family, tiny_model, machine, tmp_path):
    folder = tiny_model(family)
    examples = oracle.random_examples(**LONG)
    source = with_experts(folder)
    expected = stock_gradient(folder, source, examples, tmp_path)
    with oracle.Harness(source, machine) as ours:
        for settings in (
            {},
            {"share": False, "recompute": 4},
            {"micro_batch_tokens": 1, "recompute": 1, "loss_chunk": 32},
        ):
            oracle.assert_same_gradient(ours.gradient(Supervised(), examples, **settings), expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", EVERY)
def test_4_bits_give_pefts_gradient_on_the_rounded_weights(family, tiny_model, machine, tmp_path):
    folder = tiny_model(family)
    examples = oracle.random_examples()
    source = with_experts(folder)
    expected = stock_gradient(folder, source, examples, tmp_path, bits=4)
    with oracle.Harness(source, machine, 4) as ours:
        oracle.assert_same_gradient(ours.gradient(Supervised(), examples), expected)


def relative_gap(actual, expected):
    actual, expected = (np.concatenate([grads[name].ravel() for name in sorted(grads)]) for grads in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def gap_in_transformers(source, examples, dtype, folder):
    adapter = oracle.saved(source, folder / "adapter")
    gradients = []
    for kind in (dtype, "float32"):
        stock = oracle.stock_model(source.model.name, adapter, bits=4)
        for frozen in (value for value in stock.parameters() if not value.requires_grad):
            frozen.data = frozen.data.to(getattr(torch, kind))
        (64 * oracle.stock_loss(stock, examples)).backward()
        gradients.append(oracle.stock_gradients(stock))
    return relative_gap(*gradients)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", EVERY)
def test_half_precision_is_near_float32(family, dtype, tiny_model, machine, as_on_a_mac, tmp_path):
    source = with_experts(tiny_model(family))
    examples = oracle.random_examples((31, 9, 22))
    with oracle.Harness(source, machine, 4) as exact, oracle.Harness(source, machine | {"dtype": dtype}, 4) as half:
        expected_loss, expected = exact.gradient(Supervised(), examples, loss_scale=64.0)
        loss, actual = half.gradient(Supervised(), examples, loss_scale=64.0)
    # Rounding sends a few tokens to other experts.
    allowed = 0.35 if oracle.has_experts(source.model.name) else 0.15
    gap = relative_gap(actual, expected)
    assert abs(loss / expected_loss - 1) < 0.01
    # Some random models amplify rounding in transformers too, which unlike macft does not round the scales as well.
    assert gap < allowed or gap < 2.5 * gap_in_transformers(source, examples, dtype, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "glm4_moe_lite", "granitemoehybrid", "deberta-v2"])
def test_dropout_is_the_same_on_padded_rows_under_any_split(family, tiny_model, machine):
    labels = ["a", "b"] if family in ENCODERS else None
    source = oracle.random_source(tiny_model(family), labels)
    examples = oracle.random_examples(pooled=0 if labels else None)
    task = SingleLabel(labels) if labels else Supervised()
    examples = replace(examples, labels=sparse_labels(np.eye(2)[[0, 1, 1, 0, 1]]) if labels else None)
    with oracle.Harness(source, TORCH, dropout=0.3) as plain, oracle.Harness(source, machine, dropout=0.3) as ours:
        expected = plain.gradient(task, examples, seed=3)
        assert abs(expected[0] - plain.gradient(task, examples)[0]) > 1e-3
        oracle.assert_same_gradient(ours.gradient(task, examples, seed=3, micro_batch_tokens=1, recompute=2), expected)


@needs_mlx
@pytest.mark.slow
@pytest.mark.parametrize("family", [*KINDS, "lfm2"])
def test_compiled_blocks_give_the_plain_gradient(family, tiny_model, mlx_compiles):
    with oracle.Harness(with_experts(tiny_model(family)), MLX) as ours:
        for seed in (0, 1):  # The second has the first's shapes, so its indices must not have been frozen.
            examples = oracle.random_examples(seed=seed)
            expected = ours.gradient(Supervised(), examples)
            oracle.assert_same_gradient(ours.gradient(Supervised(), examples, compile=True, recompute=1), expected)


@pytest.mark.slow
@needs_mlx
@pytest.mark.parametrize("family", [family for family in DECODERS if family not in PLAIN_DECODERS])
def test_blocks_of_one_kind_may_stand_in_for_each_other(family, tiny_model):
    """As when they are compiled, which for speed is left to the slow tests."""
    source = with_experts(tiny_model(family))
    examples = oracle.random_examples((31, 9))
    with oracle.Harness(source, MLX) as ours:
        oracle.assert_same_gradient(
            ours.gradient(Supervised(), examples, compile=True), ours.gradient(Supervised(), examples)
        )


class Stop(Exception):
    pass


@pytest.mark.slow
@needs_mlx
@pytest.mark.parametrize(
    "family", [family if family == "gpt_oss" else pytest.param(family, marks=pytest.mark.slow) for family in DECODERS]
)
def test_a_run_resumes_on_the_other_backend(family, tiny_model, train, tmp_path):
    def stop(record):
        if record["step"] == 3:
            raise Stop

    folder = tiny_model(family)
    settings = {"model": folder, "lora__experts": oracle.has_experts(folder), "train__steps": 4, "train__save_every": 2}
    settings |= {"train__learning_rate": 3e-4, "data__valid": "none"}
    with pytest.raises(Stop):
        train(MLX, stop, output=tmp_path / "run", **settings)
    resumed = runs.losses_of(train(TORCH, output=tmp_path / "run", **settings))
    unbroken = runs.losses_of(train(TORCH, **settings))
    np.testing.assert_allclose(resumed, unbroken, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "lfm2"])
def test_a_classifier_that_transformers_has_no_class_for(family, tiny_model, machine, train):
    run = train(machine, model=tiny_model(family), data__train=samples.labelled(), train__steps=2)
    with macft.load(run, machine=machine) as model:
        actual = model.predict("ocean tides")[0]["scores"]
        tokens = model._session.source.model.tokenizer.encode(["ocean tides"])[0]
    stock = oracle.stock_model(tiny_model(family))
    stock = peft.PeftModel(
        stock, peft.LoraConfig.from_pretrained(run / "adapter", task_type=None, modules_to_save=None)
    )
    stock.load_adapter(run / "adapter", "default")
    hidden = stock.get_decoder()(input_ids=torch.tensor([tokens])).last_hidden_state[0, -1]
    logits = torch.from_numpy(runs.adapter_of(run)["base_model.model.score.weight"]) @ hidden
    np.testing.assert_allclose(list(actual.values()), logits.softmax(0).detach().numpy(), atol=1e-4)
    assert runs.macft_cli("export", run, "--to", "hf", "--out", "out").refused("no classifier class", family)
    assert "no classifier class" in macft.export(run, to="peft", out="adapter").check["not_checked"][0]


@pytest.mark.parametrize(
    ("family", "words", "named"),
    [
        ("mixtral", ["lora.experts=true", "lora.dropout=0.1"], "lora.dropout"),
        ("llama", ["lora.experts=true"], "has no experts"),
        ("nemotron_h", ["lora.targets=out_proj"], "PEFT cannot load"),
    ],
)
def test_adapters_that_cannot_be_had(family, words, named, tiny_model, chats):
    assert runs.macft_cli("train", f"model={tiny_model(family)}", f"data.train={chats}", *words).refused(named)


def test_latent_attention_can_be_adapted_by_name(tiny_model, machine, tmp_path):
    folder = tiny_model("glm4_moe_lite")
    examples = oracle.random_examples()
    source = oracle.random_source(folder, targets=["kv_b_proj"])
    expected = stock_gradient(folder, source, examples, tmp_path)
    with oracle.Harness(source, machine) as ours:
        oracle.assert_same_gradient(ours.gradient(Supervised(), examples), expected)
    assert runs.macft_cli("export", "adapter", "--to", "mlx-adapter", "--out", "out").refused("kv_b_proj")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "gemma3n_text", "qwen3_5"])
def test_adapting_only_some_blocks(family, tiny_model, machine, tmp_path):
    """Keys that a lower block shares with a higher one carry their gradient, or need none."""
    folder = tiny_model(family)
    examples = oracle.random_examples()
    for layers in ([1], [3]):
        source = oracle.random_source(folder, layers=layers)
        with oracle.Harness(source, machine) as ours:
            oracle.assert_same_gradient(
                ours.gradient(Supervised(), examples, recompute=1), stock_gradient(folder, source, examples, tmp_path)
            )


@pytest.mark.slow
def test_gemma_3n_beside_its_vision_and_audio_parts(tiny_model, machine, tmp_path):
    """transformers needs timm to build them, so the reference is the text model, whose tensors have the same names."""
    text = tiny_model("gemma3n_text")
    examples = oracle.random_examples()
    multimodal = shutil.copytree(text, tmp_path / "multimodal")
    config = {
        "model_type": "gemma3n",
        "text_config": json.loads((text / "config.json").read_text()),
        "eos_token_id": [2, 9],
    }
    (multimodal / "config.json").write_text(json.dumps(config))
    tensors = {
        re.sub(r"^model\.(language_model\.)?", "model.language_model.", name): value
        for name, value in read_tensors(text / "model.safetensors").items()
    }
    write_tensors(multimodal / "model.safetensors", tensors | {"model.audio_tower.gain": np.ones(3, np.float32)})
    source = oracle.random_source(text)
    loss, grads = stock_gradient(text, source, examples, tmp_path)
    moved = open_source("adapter", str(multimodal))
    with oracle.Harness(moved, machine) as ours:
        renamed = {name.replace("model.", "model.language_model.", 1): value for name, value in grads.items()}
        oracle.assert_same_gradient(ours.gradient(Supervised(), examples), (loss, renamed))
    assert moved.model.tokenizer.model_stops == {2, 9}
    macft.export(oracle.saved(moved, tmp_path / "moved"), to="hf", out="merged")
    assert "model.audio_tower.gain" in read_tensors(tmp_path / "merged" / "model.safetensors")
