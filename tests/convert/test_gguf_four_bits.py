"""A 4-bit base with its adapter beside it, the adapter alone, and a merged file in the place of such a pair."""

from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest

import macft
from macft.adapters.adapter import A, B
from macft.adapters.metadata import AdapterMetadata
from macft.convert.gguf import ollama
from macft.models.base import open_model
from macft.models.weights.quantization import Quantized, as_float32, quantize
from macft.models.weights.tensor_files import read_tensors
from tests.convert.gguf_cases import ROPE, gaps
from tests.convert.programs import needs_llama_cpp
from tests.support import oracle, runs
from tests.support.packed import FORMATS, with_tensors

UP = "model.layers.0.mlp.up_proj"
PAIR = {"to": "gguf", "quantize": 4, "separate_adapter": True}


def adapter_for(base, bits, name="adapter", **lora):
    """Saves a random adapter that says it was trained on a base quantized to `bits`."""
    source = replace(oracle.random_source(base, **lora), metadata=AdapterMetadata(quantize=bits))
    return oracle.saved(source, Path(name))


def tensors_of(file):
    """Returns the type and the decoded values of each tensor in a GGUF file."""
    return {t.name: (t.tensor_type.name, gguf.dequantize(t.data, t.tensor_type)) for t in gguf.GGUFReader(file).tensors}


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir() if path.is_file())


@pytest.mark.slow
def test_a_4_bit_runs_base_keeps_its_very_values(tiny_model, train, capsys):
    base = tiny_model(dtype="bfloat16", intermediate_size=96)
    check = macft.export(train(model=base, quantize=4), out="out", **PAIR).check
    assert check["tuning_survived"] == pytest.approx(1, abs=0.02) and check["merged_into"] is None
    assert "was trained on" not in capsys.readouterr().err
    assert names_in("out") == ["macft.json", "model-lora.gguf", "model.gguf"]
    stored = tensors_of("out/model.gguf")
    trained_on = dict(open_model(str(base)).weights(4).block(0))
    assert stored["blk.0.ffn_up.weight"][0] == "Q4_1" and stored["token_embd.weight"][0] == "Q8_0"
    assert np.array_equal(stored["blk.0.ffn_up.weight"][1], as_float32(trained_on["mlp.up_proj.weight"]))
    # The run did not quantize a width of 96, which is no multiple of its groups.
    assert stored["blk.0.ffn_down.weight"][0] == "F16"


@pytest.mark.parametrize(("bits", "words"), [(None, "unquantized"), (8, "8-bit")])
def test_another_runs_base_is_rounded_from_the_original(bits, words, llama, capsys):
    macft.export(adapter_for(llama, bits), out="out.gguf", **PAIR)
    assert f"trained on {words} weights" in capsys.readouterr().err and Path("out-lora.gguf").is_file()
    rounded = as_float32(quantize(open_model(str(llama)).weights().weight(f"{UP}.weight"), 4, 32))
    np.testing.assert_allclose(tensors_of("out.gguf")["blk.0.ffn_up.weight"][1], rounded, atol=5e-4)


def test_a_plain_model_has_no_adapter_and_an_odd_width_stays_in_float16(tiny_model):
    macft.export(tiny_model(intermediate_size=80), to="gguf", out="out.gguf", quantize=4)
    assert names_in(".") == ["Modelfile", "out.gguf"] and "ADAPTER" not in Path("Modelfile").read_text()
    assert [tensors_of("out.gguf")[f"blk.0.ffn_{part}.weight"][0] for part in ("up", "down")] == ["Q4_1", "F16"]


def test_a_published_base_with_bits_and_groups_mixed(llama, tmp_path):
    settings = {
        "model.layers.0.self_attn.q_proj": {"bits": 4, "group_size": 128},
        "model.layers.0.self_attn.k_proj": {"bits": 3, "group_size": 64},
        "model.layers.0.mlp.up_proj": {"bits": 4, "group_size": 32},
        "model.layers.0.mlp.down_proj": {"bits": 6, "group_size": 64},
        "model.embed_tokens": {"bits": 4, "group_size": 64},
    }
    tensors = read_tensors(llama / "model.safetensors")
    for module, setting in settings.items():
        weight = tensors[f"{module}.weight"].astype(np.float16)
        tensors |= quantize(weight, setting["bits"], setting["group_size"]).tensors(module)
    base = with_tensors(llama, tmp_path / "base", tensors, quantization={"bits": 4, "group_size": 64} | settings)
    macft.export(adapter_for(base, None), out="out.gguf", **PAIR)
    stored = tensors_of("out.gguf")
    weights = open_model(str(base)).weights()
    kinds = [stored[f"blk.0.{name}.weight"][0] for name in ("attn_q", "attn_k", "ffn_up", "ffn_down", "ffn_gate")]
    assert kinds == ["Q4_1", "Q4_1", "Q4_1", "Q8_0", "F16"]
    for name, module in (("token_embd", "model.embed_tokens"), ("blk.0.ffn_up", UP)):
        assert np.array_equal(stored[f"{name}.weight"][1], as_float32(weights.weight(f"{module}.weight")))


@needs_llama_cpp
def test_gpt_oss_keeps_its_mxfp4_experts(tiny_model, tmp_path):
    _, config, pack = FORMATS["mxfp4"]
    folder = tiny_model("gpt_oss", rope_parameters=ROPE, num_experts_per_tok=4)
    random = np.random.default_rng(0)
    packed = {}
    dense = {}
    for name, weight in read_tensors(folder / "model.safetensors").items():
        if weight.ndim == 3:  # Only the experts are in MXFP4.
            stored, weight = pack(name, weight, random)
            packed |= stored
        else:
            packed[name] = weight
        dense[name] = weight.astype(np.float32)
    base = with_tensors(folder, tmp_path / "packed", packed, quantization_config=config)
    macft.export(base, to="gguf", out="out.gguf", quantize=4)
    kind, values = tensors_of("out.gguf")["blk.0.ffn_up_exps.weight"]
    experts = open_model(str(base)).weights().weight("model.layers.0.mlp.experts.up_proj.weight")
    assert kind == "MXFP4" and isinstance(experts, Quantized) and np.array_equal(values, as_float32(experts))
    assert np.median(gaps("out.gguf", oracle.stock_model(with_tensors(folder, tmp_path / "dense", dense)))) < 0.03


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(("out", "file"), [("alone", "alone/adapter.gguf"), ("alone.gguf", "alone.gguf")])
def test_the_adapter_alone_with_a_rank_and_a_scale_for_each_layer(out, file, llama):
    source = oracle.random_source(llama)
    tensors = dict(source.adapter.tensors)
    scales = dict(source.adapter.scales)
    for module in scales:
        if "v_proj" in module:
            tensors[f"{module}.{A}"] = tensors[f"{module}.{A}"][:2]
            tensors[f"{module}.{B}"] = tensors[f"{module}.{B}"][:, :2].copy()
        if "k_proj" in module:
            scales[module] *= 3
    source = replace(source, adapter=replace(source.adapter, tensors=tensors, scales=scales))
    adapter = oracle.saved(source, Path("adapter"))
    assert macft.export(adapter, to="gguf-adapter", out=out).check["relative_gap"] < 1e-5
    assert not list(Path().rglob("Modelfile"))
    macft.export(llama, to="gguf", out="base.gguf")
    assert gaps("base.gguf", oracle.stock_model(llama, adapter), file).max() < 0.005


def test_what_does_not_apply_is_refused(llama):
    adapter = adapter_for(llama, 4)
    classifier = oracle.saved(oracle.random_source(llama, ["yes", "no"]), Path("classifier"))
    pair = ["--to", "gguf", "--quantize", 4, "--separate-adapter"]
    for words, phrase in [
        ([adapter, *pair, "--merge-into", "original"], "--merge-into does not apply"),
        ([adapter, "--to", "gguf-adapter", "--quantize", 4], "--quantize cannot be 4"),
        ([llama, "--to", "gguf-adapter"], "plain model"),
        ([classifier, "--to", "gguf-adapter"], "not for classifiers"),
    ]:
        assert runs.macft_cli("export", *words, "--out", "out").refused(phrase) and not Path("out").exists()


@pytest.mark.slow
def test_the_adapter_beside_a_file_is_replaced_or_removed_only_while_it_is_macfts(llama):
    first = adapter_for(llama, 4)
    second = adapter_for(llama, 4, "second", rank=2)
    lora = Path("out-lora.gguf")
    words = ["--to", "gguf", "--out", "out.gguf", "--overwrite"]
    pair = ["--quantize", 4, "--separate-adapter"]
    lora.write_bytes(b"mine")
    assert runs.macft_cli("export", first, *words, *pair).refused("out-lora.gguf", "did not write")
    assert names_in(".") == ["out-lora.gguf"]
    lora.unlink()

    macft.export(first, out="out.gguf", **PAIR)
    before = lora.read_bytes()
    assert runs.macft_cli("export", second, *words, *pair).status == 0 and lora.read_bytes() != before
    assert runs.macft_cli("export", first, *words).status == 0
    assert names_in(".") == ["Modelfile", "out.gguf"] and "ADAPTER" not in Path("Modelfile").read_text()

    macft.export(second, out="out.gguf", overwrite=True, **PAIR)
    lora.write_bytes(before)
    assert runs.macft_cli("export", second, *words, *pair).refused("out-lora.gguf", "changed")
    assert runs.macft_cli("export", second, *words).status == 0 and lora.read_bytes() == before


def as_an_earlier_release_wrote_it(modelfile, model_name):
    """Writes a pair's Modelfile, with the checksum that shows it to be macft's."""
    lines = [f"FROM ./{model_name}", f"ADAPTER ./{Path(model_name).stem}-lora.gguf", 'TEMPLATE """{{ .Prompt }}"""']
    lines.insert(1, ollama._checksum_line(lines))
    Path(modelfile).write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize("modelfile", ["Modelfile", "out.Modelfile"])
@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"to": "gguf"}, ["Modelfile", "out.gguf"]),
        (PAIR, ["out-lora.gguf", "out.gguf"]),
        ({"to": "gguf-adapter"}, ["out.gguf"]),
    ],
    ids=["merged", "pair", "adapter"],
)
def test_an_export_over_an_earlier_pair_leaves_nothing_stale(options, names, modelfile, llama, monkeypatch):
    monkeypatch.setattr("macft.convert.export.verify", lambda *_: {})
    adapter = adapter_for(llama, 4)
    macft.export(adapter, out="out.gguf", **PAIR)
    as_an_earlier_release_wrote_it(modelfile, "out.gguf")
    macft.export(adapter, out="out.gguf", overwrite=True, **options)
    assert names_in(".") == names and not any("ADAPTER" in path.read_text() for path in Path().glob("*Modelfile"))


def test_an_edited_modelfile_of_an_earlier_pair_stays_with_a_notice(llama, capsys):
    adapter = adapter_for(llama, 4)
    macft.export(adapter, out="out.gguf", **PAIR)
    assert "no Modelfile is written" in capsys.readouterr().err
    edited = "FROM ./out.gguf\nADAPTER ./out-lora.gguf\nSYSTEM Mine\n"
    Path("Modelfile").write_text(edited)
    macft.export(adapter, to="gguf", out="out.gguf", overwrite=True)
    assert names_in(".") == ["Modelfile", "out.Modelfile", "out.gguf"] and Path("Modelfile").read_text() == edited
    assert "Its ADAPTER line" in capsys.readouterr().err


def test_the_modelfile_of_an_earlier_pair_is_not_pushed(llama, hub):
    macft.export(adapter_for(llama, 4), out="out", **PAIR)
    as_an_earlier_release_wrote_it("out/Modelfile", "model.gguf")
    assert runs.macft_cli("push", "out", "someone/tuned").status == 0
    assert "model-lora.gguf" in hub.files and "Modelfile" not in hub.files


def test_a_base_is_pushed_with_its_adapter_or_not_at_all(llama, hub):
    adapter = adapter_for(llama, 4)
    macft.export(adapter, to="peft", out="peft")
    macft.export(adapter, out="out.gguf", **PAIR)
    assert all(runs.macft_cli("push", path, "someone/tuned").status == 0 for path in ("peft", "out.gguf"))
    assert hub.files["out-lora.gguf"] == Path("out-lora.gguf").read_bytes() and "adapter_model.safetensors" in hub.files
    assert b'--model "out.gguf" --lora "out-lora.gguf"' in hub.files["README.md"]
    assert runs.macft_cli("push", "out-lora.gguf", "someone/tuned").status == 0
    assert b"A LoRA adapter for" in hub.files["README.md"]
    Path("out-lora.gguf").unlink()
    assert runs.macft_cli("push", "out.gguf", "someone/tuned").refused("only the base")
