"""Merged models, each loaded in the library that it is for."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import transformers

import macft
from macft.convert.formats import hf
from macft.convert.formats.registry import FORMATS, suggested_format
from macft.convert.merging import merged_tensors
from macft.models.weights import tensor_files
from tests.support import oracle, runs, samples
from tests.support.libraries import in_mlx_lm, logits_of
from tests.support.machines import needs_mlx
from tests.support.tiny import DECODERS, ENCODERS, as_mlx_lm_runs_it


def tensor_shapes(folder):
    shapes = {}
    for path in folder.glob("*.safetensors"):
        shapes |= {name: tensor.shape for name, tensor in tensor_files.list_tensors(path).items()}
    return shapes


@pytest.mark.slow_except("llama-hf", "llama-mlx", "qwen3_moe-hf")
@pytest.mark.parametrize("to", ["hf", pytest.param("mlx", marks=needs_mlx)])
@pytest.mark.parametrize("family", DECODERS)
def test_a_merged_model_matches_base_plus_adapter(family, to, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "_SHARD_BYTES", 600_000)
    base = tiny_model(family, **as_mlx_lm_runs_it(family))
    adapter = oracle.saved(oracle.random_source(base, experts=oracle.has_experts(base)), tmp_path / "adapter")
    check = runs.macft_cli("export", adapter, "--to", to, "--out", "out", "--json").json["check"]
    # In a random gated delta layer, float32's rounding alone gives 1e-4 under some processors' kernels.
    tolerance = 3e-4 if family.startswith("qwen3_5") else 1e-4
    assert check["passed"] and check["max_gap"] < tolerance
    if to == "mlx" and family in ("mistral", "qwen2", "gemma2", "phi3"):  # Their windows are 12 tokens long.
        assert check["library"] is None and "ignores this model's sliding window" in check["not_checked"][0]
    else:
        assert check["library"] == {"hf": "transformers", "mlx": "mlx-lm"}[to] and check["library_gap"] < tolerance
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 1
    exported_logits = logits_of("out") if to == "hf" else in_mlx_lm("out")
    np.testing.assert_allclose(exported_logits, logits_of(base, adapter), atol=tolerance)
    if to == "hf":  # Vision parts and all, under the names and in the layout that they were published in.
        assert tensor_shapes(tmp_path / "out") == tensor_shapes(base)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*ENCODERS, "llama", "gemma3_text"])
def test_a_merged_classifier_runs_in_a_pipeline(family, train, tiny_model):
    rows = samples.multilabelled() if family == "bert" else samples.labelled()
    run = train(model=tiny_model(family), data__train=rows)
    assert macft.export(run, to="hf", out="out").check["library"] == "transformers"
    texts = ["ocean", "tea and honey and bread"]
    outputs = transformers.pipeline("text-classification", "out", top_k=None, device="cpu")(texts, batch_size=2)
    for scores, expected, reloaded in zip(outputs, macft.load(run).predict(texts), macft.load("out").predict(texts)):
        assert {entry["label"]: entry["score"] for entry in scores} == pytest.approx(expected["scores"], abs=1e-4)
        assert reloaded["scores"] == pytest.approx(expected["scores"], abs=1e-4)


@pytest.mark.slow
def test_a_quantized_run_merges_into_what_it_was_trained_on_and_is_not_requantized(train, llama, tmp_path):
    run = train(quantize=4)
    assert macft.export(run, to="hf", out="trained-on").check["merged_into"] == "dequantized"
    assert macft.export(run, to="hf", out="original", merge_into="original").check["merged_into"] == "original"
    np.testing.assert_allclose(logits_of("trained-on"), logits_of(llama, run / "adapter", bits=4), atol=1e-4)
    np.testing.assert_allclose(logits_of("original"), logits_of(llama, run / "adapter"), atol=1e-4)
    macft.export(run, to="mlx", out="mlx")
    assert "quantization" not in json.loads((tmp_path / "mlx" / "config.json").read_text())


@pytest.mark.slow
def test_a_4_bit_export_of_a_4_bit_run_starts_from_the_original_weights(train, plain_rounding, capsys):
    run = train(quantize=4, train__learning_rate=2e-4)
    erased = macft.export(run, to="mlx", out="erased", quantize=4, merge_into="dequantized").check
    assert erased["tuning_survived"] < 0.5 and "of the tuning survived" in capsys.readouterr().err
    default = macft.export(run, to="mlx", out="default", quantize=4).check
    assert default["merged_into"] == "original" and default["tuning_survived"] > 0.75


@needs_mlx
@pytest.mark.parametrize("tied", [False, True])
def test_mlx_quantized_weights_go_back_to_hugging_face(tied, tiny_model):
    check = macft.export(tiny_model(tie_word_embeddings=tied), to="mlx", out="packed", quantize=4).check
    assert check["library"] == "mlx-lm"
    macft.export("packed", to="hf", out="dense")
    np.testing.assert_allclose(logits_of("dense"), in_mlx_lm("packed"), atol=1e-4)


def test_a_failed_check_exits_2_and_leaves_what_was_there(llama, tmp_path, monkeypatch):
    adapter = oracle.saved(oracle.random_source(llama), tmp_path / "adapter")
    words = ["export", adapter, "--to", "hf", "--out", "out"]
    assert runs.macft_cli(*words).status == 0 and runs.macft_cli(*words).refused("exists", "--overwrite")
    before = logits_of("out")

    def with_one_matrix_transposed(request):
        for name, weight in merged_tensors(request):
            yield name, weight.T if "1.self_attn.o_proj" in name else weight

    monkeypatch.setattr(hf, "merged_tensors", with_one_matrix_transposed)
    assert runs.macft_cli(*words, "--overwrite").refused("failed its check")
    assert (logits_of("out") == before).all() and not list(tmp_path.glob(".partial-*"))


def test_what_must_not_be_replaced_or_cannot_be_written(train, llama, tiny_model, tmp_path):
    run = train()
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "cat.jpg").touch()
    for source, words, phrase in [
        (run, ["--to", "hf", "--out", run, "--overwrite"], "holds the source"),
        (run, ["--to", "hf", "--out", llama, "--overwrite"], "holds the source"),
        (run, ["--to", "hf", "--out", "photos", "--overwrite"], "not an earlier export"),
        (run, ["--to", "guff", "--out", "out"], "Did you mean gguf?"),
        (run, ["--to", "hf", "--out", "out", "--quantize", 4], "--quantize cannot be 4"),
        (run, ["--to", "hf", "--out", "out", "--dtype", "int8"], "--dtype cannot be int8"),
        (run, ["--to", "hf", "--out", "out", "--merge-into", "both"], "--merge-into cannot be both"),
        (llama, ["--to", "peft", "--out", "out"], "plain model"),
        (tiny_model(hidden_act="gelu"), ["--to", "mlx", "--out", "out"], "would ignore this model's activation"),
        (tiny_model("muse_glimmer"), ["--to", "gguf", "--out", "out"], "llama, mistral, mixtral"),
    ]:
        assert runs.macft_cli("export", source, *words).refused(phrase) and not (tmp_path / "out").exists()


@needs_mlx
def test_a_granite_with_no_experts_goes_to_mlx(tiny_model):
    base = tiny_model("granitemoehybrid", num_local_experts=0, position_embedding_type="rope")
    assert macft.export(base, to="mlx", out="out").check["library_gap"] < 1e-4


@pytest.mark.slow
@needs_mlx
def test_the_suggested_format_can_hold_the_source(llama, tiny_model):
    # This family is not verified, so what mlx-lm's layout holds of it cannot go back to transformers.
    converted = Path(macft.export(tiny_model("qwen3_next"), to="mlx", out="converted").out)
    cases = [(llama, None, "hf"), (llama, ["a", "b"], "hf"), (converted, None, "mlx"), (converted, ["a", "b"], "peft")]
    for base, labels, expected in cases:
        assert suggested_format(oracle.random_source(base, labels)).name == expected


def test_the_commands_help_names_every_format():
    """The help spells them out, since importing the formats would slow it down."""
    words = re.findall(r"[\w-]+", runs.macft_cli("export", "--help").out)
    assert set(FORMATS) <= set(words)
