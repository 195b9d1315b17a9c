"""The export's check fails on each kind of fault that is planted in a writer."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest

import macft
from macft.adapters.adapter import B
from macft.adapters.source import open_source
from macft.convert import hf, mlx_model
from macft.convert.export import FORMATS
from macft.convert.gguf import blocks as gguf_blocks
from macft.convert.gguf import model as gguf_model
from macft.convert.gguf.layout import GgufLayout
from macft.models.tokenization.tokenizer import Tokenizer
from tests.support import oracle

MERGED = [("hf", {}), ("hf", {"dtype": "bfloat16"}), ("mlx", {"quantize": 4}), ("mlx", {"quantize": 8})]
MERGED += [("gguf", {}), ("gguf", {"quantize": 8}), ("gguf", {"quantize": 4})]


@pytest.fixture
def adapter(llama, tmp_path):
    """Its update is a hundredth of the weights, as after a short run."""
    return oracle.saved(oracle.random_source(llama, alpha=0.6), tmp_path / "adapter")


@pytest.fixture
def fails(adapter, tmp_path):
    def export(to, options, cause):
        with pytest.raises(macft.MacftError, match=f"failed its check.*{cause}"):
            macft.export(adapter, to=to, out="out", **options)
        return not (tmp_path / "out").exists() and not list(tmp_path.glob(".partial-*"))

    return export


def plant_in_adapter(monkeypatch, to, change):
    write = FORMATS[to].write

    def faulty(request, *place):
        adapter = request.source.adapter
        tensors = {name: change(name, value) if name.endswith(B) else value for name, value in adapter.tensors.items()}
        write(replace(request, source=replace(request.source, adapter=replace(adapter, tensors=tensors))), *place)

    monkeypatch.setattr(FORMATS[to], "write", faulty)


@pytest.mark.parametrize(
    "change",
    [lambda _, b: 0 * b, lambda name, b: 0 * b if "1.self_attn.k_proj" in name else b, lambda _, b: 1.1 * b],
    ids=["left out", "one layer left out", "scaled by 1.1"],
)
@pytest.mark.parametrize(("to", "options"), [*MERGED, ("peft", {}), ("mlx-adapter", {}), ("gguf-adapter", {})], ids=str)
def test_a_wrong_adapter(to, options, change, fails, monkeypatch):
    plant_in_adapter(monkeypatch, to, change)
    assert fails(to, options, "_proj")


@pytest.mark.slow
@pytest.mark.parametrize(("to", "options"), MERGED, ids=str)
def test_one_wrong_row_of_the_embedding(to, options, fails, monkeypatch):
    writer = {"hf": hf, "mlx": mlx_model, "gguf": gguf_model}[to]
    tensors = writer.merged_tensors
    last_row_lost = lambda w: np.concatenate([w[:-1], 0 * w[-1:]])  # noqa: E731
    monkeypatch.setattr(
        writer, "merged_tensors", lambda r: ((n, last_row_lost(w) if "embed" in n else w) for n, w in tensors(r))
    )
    assert fails(to, options, "embed_tokens")


@pytest.mark.parametrize(("to", "options"), [*MERGED[-3:], ("gguf-adapter", {})], ids=str)
def test_gguf_without_its_query_and_key_permutation(to, options, fails, monkeypatch):
    monkeypatch.setattr(GgufLayout, "with_rows_in_order", lambda _, name, values: values)
    assert fails(to, options, "[qk]_proj")


@pytest.mark.parametrize(
    ("step", "cause"), [("with_rows_in_order", "linear_attn"), ("with_columns_in_order", "out_proj"), ("small", "norm")]
)
def test_gguf_without_a_step_that_qwen3_5_needs(step, cause, tiny_model, monkeypatch):
    monkeypatch.setattr(GgufLayout, step, lambda _, name, values: values)
    with pytest.raises(macft.MacftError, match=f"failed its check.*{cause}"):
        macft.export(tiny_model("qwen3_5_text"), to="gguf", out="out", quantize=4)


def test_gguf_with_its_codes_in_the_wrong_order(fails, monkeypatch):
    repacked = gguf_blocks._repacked
    swapped = lambda weight: replace(weight, words=weight.words.byteswap())  # noqa: E731
    monkeypatch.setattr(gguf_blocks, "_repacked", lambda name, weight: repacked(name, swapped(weight)))
    assert fails("gguf", {"quantize": 4}, "_proj")


def test_a_4_bit_base_with_the_adapter_merged_in_as_well(fails, adapter, monkeypatch):
    tensors, source = gguf_model.merged_tensors, open_source(str(adapter))
    monkeypatch.setattr(gguf_model, "merged_tensors", lambda request: tensors(replace(request, source=source)))
    assert fails("gguf", {"quantize": 4}, "_proj")


def test_a_gguf_adapter_with_a_wrong_alpha(fails, monkeypatch):
    add = gguf.GGUFWriter.add_float32
    monkeypatch.setattr(gguf.GGUFWriter, "add_float32", lambda writer, key, value: add(writer, key, 1.1 * value))
    assert fails("gguf-adapter", {}, "_proj")


def test_a_modelfile_that_leaves_out_the_adapter(fails, monkeypatch):
    modelfile = gguf_model.modelfile
    monkeypatch.setattr(gguf_model, "modelfile", lambda source, name, _: modelfile(source, name))
    assert fails("gguf", {"quantize": 4}, "Modelfile")


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [({"rope.freq_base": 550.0}, "rope"), ({"attention.head_count_kv": 2}, "head_count_kv")],
)
def test_gguf_with_a_wrong_header(wrong, cause, fails, monkeypatch):
    """Even where the check is misled in the same way as the writer."""
    header = gguf_model.header
    for module in ("gguf.model", "gguf.check"):
        monkeypatch.setattr(f"macft.convert.{module}.header", lambda layout: header(layout) | wrong)
    assert fails("gguf", {}, cause)


def test_a_wrong_config_beside_4_bit_weights(fails, monkeypatch):
    config = mlx_model.merged_config
    monkeypatch.setattr(mlx_model, "merged_config", lambda *given: config(*given) | {"rms_norm_eps": 1e-3})
    assert fails("mlx", {"quantize": 4}, "config")


def test_wrong_stop_tokens(fails, monkeypatch):
    wrong = json.dumps({"eos_token_id": [2, 9]})
    monkeypatch.setattr(hf, "write_generation_config", lambda _, to: (to / "generation_config.json").write_text(wrong))
    assert fails("hf", {}, "stop")


def test_a_wrong_tokenizer(fails, monkeypatch):
    save = Tokenizer.save

    def without_merges(tokenizer, folder, *others):
        save(tokenizer, folder, *others)
        described = json.loads((folder / "tokenizer.json").read_text())
        described["model"]["merges"] = []
        (folder / "tokenizer.json").write_text(json.dumps(described))

    monkeypatch.setattr(Tokenizer, "save", without_merges)
    assert fails("hf", {}, "tokenizer")


def test_files_that_the_library_reads_otherwise(fails, monkeypatch):
    pytest.importorskip("mlx_lm")
    config = mlx_model.merged_config
    monkeypatch.setattr(mlx_model, "merged_config", lambda *given: config(*given) | {"rope_traditional": True})
    assert fails("mlx", {}, "in mlx-lm")
