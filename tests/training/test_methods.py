"""DoRA, full tuning and new tokens: their gradients against PEFT's and transformers', and their runs."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import macft
from macft.adapters.adapter import MAGNITUDE, ROWS
from macft.adapters.metadata import AdapterMetadata
from macft.adapters.methods import full_tuning_adapter, with_magnitudes, with_token_rows
from macft.adapters.source import Source
from macft.data.examples import Examples
from macft.models.base import open_model
from macft.recipe import Lora
from macft.tasks.sft import Supervised
from tests.support import facts, oracle, runs, samples, tiny
from tests.support.machines import needs_mlx

RUNTIME_SETTINGS = [{}, {"micro_batch_tokens": 40, "recompute": 1, "loss_chunk": 16}]
NEW_TOKENS = [*(f"<new{n}>" for n in range(10)), "<|im_end|>"]  # The tiny models have 8 spare rows.
METHODS = {
    "dora": {"method": "dora"},
    "dora at 4 bits": {"method": "dora", "quantize": 4, "lora__dropout": 0.1},
    "full": {"method": "full", "train__learning_rate": 3e-4},
    "full, in part, with tokens": {"method": "full", "lora__layers": 1, "new_tokens": [*NEW_TOKENS, "matey"]},
    "tokens": {"new_tokens": [*NEW_TOKENS, "matey"], "lora__layers": 1},
}


def perturbed(source, ending):
    random = np.random.default_rng(2)
    tensors = source.adapter.tensors
    moved = {}
    for name, tensor in tensors.items():
        if name.endswith(ending):
            moved[name] = tensor * random.uniform(0.7, 1.3, tensor.shape).astype(np.float32)
    return replace(source, adapter=replace(source.adapter, tensors=tensors | moved))


def dora_source(folder, bits=None):
    source = oracle.random_source(folder)
    return perturbed(replace(source, adapter=with_magnitudes(source.adapter, source.model.weights(bits))), MAGNITUDE)


def token_source(folder):
    source = oracle.random_source(folder, layers=1)
    model = source.model.with_new_tokens(NEW_TOKENS, "")
    adapter = with_token_rows(source.adapter, model, True, model.weights())
    return perturbed(replace(source, model=model, adapter=adapter), ROWS)


def reference_gradient(model, examples):
    loss = oracle.stock_loss(model, examples)
    loss.backward()
    return loss.item(), oracle.stock_gradients(model)


@pytest.mark.slow_except("llama-4")
@pytest.mark.parametrize(("family", "bits"), [("qwen2", None), ("llama", 4), ("qwen3_5_text", None), ("gpt2", None)])
def test_dora_has_pefts_gradients(family, bits, tiny_model, machine, tmp_path):
    folder = tiny_model(family)
    source = dora_source(folder, bits)
    examples = oracle.random_examples()
    expected = reference_gradient(oracle.stock_model(folder, oracle.saved(source, tmp_path / "a"), bits=bits), examples)
    for stream in (0, 9):
        with oracle.Harness(source, machine, bits, stream=stream) as ours:
            for runtime in RUNTIME_SETTINGS:
                oracle.assert_same_gradient(ours.gradient(Supervised(), examples, **runtime), expected)


def test_dora_under_dropout_has_pefts_gradients(llama, machine, tmp_path):
    from macft.adapters.adapter import dropout_feature_keys, dropout_threshold
    from macft.data.batching.hashing import prefix_hashes

    source = dora_source(llama)
    examples = oracle.random_examples((20,))
    stock = oracle.stock_model(llama, oracle.saved(source, tmp_path / "a")).train()
    keys = prefix_hashes(examples.tokens, 7)
    for name in source.adapter.scales:
        layer = stock.base_model.model.get_submodule(name)
        mask = (
            torch.tensor(keys[:, None] * dropout_feature_keys(name, layer.in_features) >= dropout_threshold(0.3)) / 0.7
        )
        layer.lora_dropout["default"] = torch.nn.Dropout(0)
        layer.lora_dropout["default"].forward = mask.mul
    with oracle.Harness(source, machine, dropout=0.3) as ours:
        oracle.assert_same_gradient(ours.gradient(Supervised(), examples, seed=7), reference_gradient(stock, examples))


def full_tuning_gradients(stock, source):
    """Under macft's names, where each expert's gate and up projection are apart."""
    gradients = oracle.stock_gradients(stock)
    spec = source.model.spec
    family = spec.family
    for block in spec.blocks:
        for path in block.experts:
            fused, rows = block.adapted_as(path, interleaved=family.interleaved_experts)
            grad = gradients[f"{block.prefix}.{fused}"]
            if family.interleaved_experts:
                grad = grad.swapaxes(1, 2)
            gradients[f"{block.prefix}.{path}.weight"] = grad[:, rows]
            if f"{path}.bias" in block.weights:
                gradients[f"{block.prefix}.{path}.bias"] = gradients[f"{block.prefix}.{fused}_bias"][:, rows]
        for path in block.linears if family.transposed else ():
            gradients[f"{block.prefix}.{path}.weight"] = gradients[f"{block.prefix}.{path}.weight"].T
    return {name: gradients[name] for name in source.adapter.fully_trained}


QUICK = ("llama", "qwen3_5_moe_text", "gpt_oss")


@pytest.mark.slow_except("llama")
@pytest.mark.parametrize(
    "family", [*QUICK, *(pytest.param(f, marks=pytest.mark.slow) for f in tiny.DECODERS if f not in QUICK)]
)
def test_full_tuning_has_transformers_gradients(family, tiny_model, machine):
    folder = tiny_model(family)
    model = open_model(str(folder))
    examples = oracle.random_examples()
    source = Source(model, full_tuning_adapter(model, Lora()), AdapterMetadata())
    stock = oracle.stock_model(folder)
    loss = reference_gradient(stock, examples)[0]
    expected = full_tuning_gradients(stock, source)
    # A key's bias has no true gradient.
    floor = 1e-2 * np.median([np.linalg.norm(gradient) for gradient in expected.values()])
    with oracle.Harness(source, machine) as ours:
        for runtime in RUNTIME_SETTINGS:
            actual_loss, actual = ours.gradient(Supervised(), examples, **runtime)
            assert actual_loss == pytest.approx(loss, rel=1e-4)
            assert actual.keys() == expected.keys()
            for name, gradient in expected.items():
                assert np.linalg.norm(actual[name] - gradient) <= 1e-4 * max(np.linalg.norm(gradient), floor), name


@pytest.mark.slow_except("llama-changes0")
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("qwen2", {"tie_word_embeddings": False}),
        ("gemma2", {}),
        ("gemma3", {}),
        ("gpt2", {}),
    ],
)
def test_new_tokens_have_pefts_gradients(family, changes, tiny_model, machine, tmp_path, request):
    folder = tiny_model(family, **changes)
    source = token_source(folder)
    examples = oracle.random_examples()
    examples.tokens[2::3] = np.resize(source.adapter.tokens, len(examples.tokens[2::3]))
    assert max(source.adapter.tokens) >= tiny.VOCABULARY
    expected = reference_gradient(oracle.stock_model(folder, oracle.saved(source, tmp_path / "a")), examples)
    for stream in (0, 0, 9):
        with oracle.Harness(source, machine, stream=stream) as ours:
            for runtime in RUNTIME_SETTINGS:
                oracle.assert_same_gradient(ours.gradient(Supervised(), examples, **runtime), expected)
        request.getfixturevalue("sliced_head")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("method", ["dora", "full", "tokens"])
def test_half_precision_stays_near_float32(method, dtype, llama, machine, as_on_a_mac):
    model = open_model(str(llama))
    source = {
        "dora": dora_source,
        "tokens": token_source,
        "full": lambda _: Source(model, full_tuning_adapter(model, Lora()), AdapterMetadata()),
    }[method](llama)
    examples = oracle.random_examples()
    gradients = []
    examples.tokens[2::3] = np.resize(source.adapter.tokens or 7, len(examples.tokens[2::3]))
    for compute_dtype in ("float32", dtype):
        with oracle.Harness(source, machine | {"dtype": compute_dtype}) as ours:
            gradients.append(ours.gradient(Supervised(), examples, loss_scale=256.0))
    oracle.assert_same_gradient(gradients[1], gradients[0], {"bfloat16": 0.15, "float16": 0.02}[dtype])


@needs_mlx
@pytest.mark.slow
@pytest.mark.parametrize("method", ["dora", "full", "tokens"])
def test_compiled_blocks_follow_the_weights_as_they_change(method, train, mlx_compiles):
    machine = {"backend": "mlx", "device": "cpu"}
    plain, compiled = (train(machine | {"compile": on}, train__steps=3, **METHODS[method]) for on in (False, True))
    np.testing.assert_allclose(runs.losses_of(compiled), runs.losses_of(plain), rtol=1e-4)


def load_in_reference_library(run, base):
    if (run / "model").is_dir():
        return transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    bits = json.loads((run / "adapter" / "macft.json").read_text())["quantize"]
    return oracle.stock_model(base, run / "adapter", bits=bits)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_run_resumes_on_the_other_backend_and_its_result_has_its_loss_in_the_stock_library(
    method, train, llama, machine, tmp_path
):
    def stop(line):
        if line["step"] == 4:
            raise KeyboardInterrupt

    settings = METHODS[method] | {"train__save_every": 3}
    run = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        train(callback=stop, output=run, **settings)
    assert macft.load(run).evaluate()["loss"] > 0
    train(machine, output=run, report=True, **settings)
    np.testing.assert_allclose(runs.losses_of(run), runs.losses_of(train(**settings)), rtol=2e-4)
    result = macft.train(run / "recipe.yaml")
    model = macft.load(run, machine=machine)
    loss = oracle.stock_loss(load_in_reference_library(run, llama), Examples.load(run / "valid.safetensors")).item()
    assert model.evaluate()["loss"] == pytest.approx(loss, rel=1e-4) == result.metrics["valid_loss"]
    assert result.metrics["valid_loss"] < result.start["valid_loss"]
    is_full_tuning = "full" in method
    assert (run / "report.html").is_file()
    assert (run / "adapter").exists() != is_full_tuning
    assert (run / "model").exists() == is_full_tuning
    compared = runs.macft_cli("compare", run, "--max-tokens", 2, "--words", "sea", "--json").json
    assert compared["tuned"]["loss"] == pytest.approx(loss, rel=1e-4)
    tolerance = 0.02 if "tokens" in method else 1e-4
    assert compared["base"]["loss"] == pytest.approx(result.start["valid_loss"], rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("method", ["dora", "full", "tokens"])
def test_each_result_reaches_every_export_that_can_hold_it(method, tied, train, tiny_model):
    run = train(model=tiny_model(tie_word_embeddings=tied), **METHODS[method] | {"lora__layers": [0]})
    loss = macft.load(run).evaluate()["loss"]
    held_out = Examples.load(run / "valid.safetensors")
    refused = ["gguf-adapter", *{"dora": [], "tokens": ["mlx-adapter"], "full": ["peft", "mlx-adapter"]}[method]]
    for to in ("peft", "mlx-adapter", "hf", "mlx", "gguf", "gguf-adapter"):
        outcome = runs.macft_cli("export", run, "--to", to, "--out", to, "--json")
        if to in refused:
            assert outcome.refused("Export to mlx" if (method, to) == ("tokens", "mlx-adapter") else "gguf")
        elif to == "gguf":
            assert outcome.json["check"]["passed"]
        else:
            assert outcome.json["check"]["library_gap"] < 1e-4
            assert macft.load(to)._session.metrics(held_out)["loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.slow
def test_a_base_model_learns_a_chat_templates_markers(tmp_path, train):
    base = tiny.make_model(tmp_path / "base", tokenizer=tiny.byte_level_tokenizer(("<s>", "<pad>", "</s>"), None))
    Path("chat.jinja").write_text(tiny.CHATML)
    settings = {"data__chat_template": "chat.jinja", "new_tokens": "<|im_start|>, <|im_end|>,sea"}
    run = train(model=base, data__train=facts.rows(), **facts.RECIPE | settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "adapter")
    assert tokenizer.tokenize("<|im_start|>sea<|im_end|>") == ["<|im_start|>", "sea", "<|im_end|>"]
    assert macft.load(run).generate("3 sea") == "water"
    again = train(
        model=base,
        lora__init=run,
        data__train=facts.rows(),
        new_tokens=["moon"],
        train__steps=1,
        train__learning_rate=1e-6,
    )
    config = json.loads((again / "adapter" / "adapter_config.json").read_text())
    assert len(config["trainable_token_indices"]["embed_tokens"]) == 4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize("method", ["dora", "full", "tokens"])
def test_a_classifier_takes_each_method(method, family, train, tiny_model, machine):
    settings = METHODS[method] | ({"new_tokens": ["ocean tides"]} if method == "tokens" else {})
    run = train(machine, model=tiny_model(family), data__train=samples.labelled(), **settings)
    result = json.loads((run / "run.json").read_text())["result"]
    assert macft.load(run).evaluate()["loss"] == pytest.approx(result["metrics"]["valid_loss"], rel=1e-4)
    tolerance = 0.1 if method == "tokens" else 1e-4
    untuned_loss = macft.load(run).evaluate(tuned=False)["loss"]
    assert untuned_loss == pytest.approx(result["start"]["valid_loss"], rel=tolerance)
    assert macft.export(run, to="hf" if method == "full" else "peft", out="out").check["library_gap"] < 1e-4


@pytest.mark.slow
def test_dora_starts_as_the_model_that_it_was_given(train):
    lora = train()
    outcome = runs.macft_cli("train", lora / "recipe.yaml", "method=dora", f"lora.init={lora}", "output=on", "--json")
    start = outcome.json["start"]
    assert start["valid_loss"] == pytest.approx(macft.load(lora).evaluate()["loss"], rel=1e-5)
    assert runs.losses_of(train(method="dora"))[0] == pytest.approx(runs.losses_of(lora)[0], rel=1e-5)


@pytest.mark.slow
def test_full_tuning_leaves_a_users_model_folder_alone_and_replaces_its_own(train, tmp_path):
    run = train(train__steps=1)
    (run / "model").mkdir()
    (run / "model" / "config.json").write_text("mine")
    with pytest.raises(macft.MacftError, match="did not write"):
        train(method="full", output=run, overwrite=True)
    (run / "model" / "config.json").rename(run / "model" / "notes.txt")
    for method in ("full", "full", "lora"):
        train(method=method, output=run, overwrite=True, train__steps=1)
    assert [path.name for path in (run / "model").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["method=full", "quantize=4"], "cannot be used with quantize"),
        (["method=full", "machine.stream=true"], "machine.stream"),
        (["method=full", "task=grpo", "reward=f1", "train.beta=0.1"], "KL term"),
        (["method=dora", "lora.experts=true"], "as in PEFT"),
        (["new_tokens=[' ']"], "new_tokens cannot be"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(words, phrase, llama, chats):
    assert runs.macft_cli("plan", f"model={llama}", f"data.train={chats}", *words).refused(phrase)


@pytest.mark.slow
def test_the_plan_counts_full_tuning_and_names_lora_where_it_does_not_fit(chats, tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path / "7b")
    words = ["plan", f"model={tmp_path / '7b'}", f"data.train={chats}", "method=full", "--hardware", "rtx-3090"]
    outcome = runs.macft_cli(*words, "--json")
    memory = json.loads(outcome.out)["memory"]
    assert outcome.refused("method=lora", "lora.layers=")
    assert memory["weights"] < 1e9
    assert memory["adapter_and_optimizer"] == pytest.approx(8 * 32 * 202.4e6, rel=0.01)  # Adam is offloaded.
    assert runs.macft_cli(*words, outcome.err.rstrip(".\n").rpartition(" ")[2]).status == 0
