"""The export's check fails on each kind of fault that is planted in a writer."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest

import macft
from macft.adapters.adapter import B
from macft.adapters.source import open_source
from macft.convert.formats import hf, mlx_model
from macft.convert.formats.registry import FORMATS
from macft.convert.gguf import check as gguf_check
from macft.convert.gguf import tensor_types
from macft.convert.gguf import writer as gguf_writer
from macft.convert.gguf.header import header_settings
from macft.convert.gguf.layout import GgufLayout
from macft.convert.merging import merged_config, merged_tensors
from macft.models.tokenization.tokenizer import Tokenizer
from tests.support import oracle

PAIR = {"quantize": 4, "separate_adapter": True}
GGUF_MODELS = [("gguf", {}), ("gguf", {"quantize": 8}), ("gguf", {"quantize": 4}), ("gguf", PAIR)]
MODELS = [("hf", {}), ("hf", {"dtype": "bfloat16"}), ("mlx", {"quantize": 4}), ("mlx", {"quantize": 8}), *GGUF_MODELS]
ADAPTERS = [("peft", {}), ("mlx-adapter", {}), ("gguf-adapter", {})]
CHANGES_TO_B = {
    "left out": lambda name, b: 0 * b,
    "one layer left out": lambda name, b: 0 * b if "1.self_attn.k_proj" in name else b,
    "scaled by 1.1": lambda name, b: 1.1 * b,
}


@pytest.fixture
def adapter(llama, tmp_path):
    """Its update is a hundredth of the weights, as after a short run."""
    return oracle.saved(oracle.random_source(llama, alpha=0.6), tmp_path / "adapter")


@pytest.fixture
def assert_check_fails(adapter, tmp_path):
    """Exports the adapter. The check must fail with `cause` in its message, and leave no file behind."""

    def export(to, options, cause):
        with pytest.raises(macft.MacftError, match=f"failed its check.*{cause}"):
            macft.export(adapter, to=to, out="out", **options)
        assert not (tmp_path / "out").exists() and not list(tmp_path.glob(".partial-*"))

    return export


def plant_in_mlx_config(monkeypatch, changes):
    monkeypatch.setattr(mlx_model, "merged_config", lambda request, config: merged_config(request, config) | changes)


@pytest.mark.parametrize("change", CHANGES_TO_B.values(), ids=list(CHANGES_TO_B))
@pytest.mark.parametrize(("to", "options"), MODELS + ADAPTERS, ids=str)
def test_a_wrong_adapter(to, options, change, assert_check_fails, plain_rounding, monkeypatch):
    """After calibration, a writer does not read the adapter. `test_tuning_kept.py` plants this fault before that."""
    write = FORMATS[to].write

    def write_changed_adapter(request, folder):
        tensors = dict(request.source.adapter.tensors)
        for name in tensors:
            if name.endswith(B):
                tensors[name] = change(name, tensors[name])
        adapter = replace(request.source.adapter, tensors=tensors)
        write(replace(request, source=replace(request.source, adapter=adapter)), folder)

    monkeypatch.setattr(FORMATS[to], "write", write_changed_adapter)
    assert_check_fails(to, options, "_proj")


@pytest.mark.slow
@pytest.mark.parametrize(("to", "options"), MODELS, ids=str)
def test_one_wrong_row_of_the_embedding(to, options, assert_check_fails, monkeypatch):
    def with_last_row_zeroed(request):
        for name, weight in merged_tensors(request):
            if "embed" in name:
                weight = np.concatenate([weight[:-1], 0 * weight[-1:]])
            yield name, weight

    writer = {"hf": hf, "mlx": mlx_model, "gguf": gguf_writer}[to]
    monkeypatch.setattr(writer, "merged_tensors", with_last_row_zeroed)
    assert_check_fails(to, options, "embed_tokens")


@pytest.mark.parametrize(("to", "options"), [*GGUF_MODELS, ("gguf-adapter", {})], ids=str)
def test_gguf_without_its_query_and_key_permutation(to, options, assert_check_fails, monkeypatch):
    monkeypatch.setattr(GgufLayout, "reorder_rows", lambda _, name, values: values)
    assert_check_fails(to, options, "[qk]_proj")


@pytest.mark.parametrize(
    ("step", "cause"),
    [("reorder_rows", "linear_attn"), ("reorder_columns", "out_proj"), ("convert_small_tensor", "norm")],
)
def test_gguf_without_a_step_that_qwen3_5_needs(step, cause, tiny_model, monkeypatch):
    monkeypatch.setattr(GgufLayout, step, lambda _, name, values: values)
    with pytest.raises(macft.MacftError, match=f"failed its check.*{cause}"):
        macft.export(tiny_model("qwen3_5_text"), to="gguf", out="out", quantize=4)


def test_gguf_with_its_codes_in_the_wrong_order(assert_check_fails, monkeypatch):
    pack = tensor_types._pack_four_bit_blocks

    def pack_with_bytes_swapped(name, weight):
        return pack(name, replace(weight, words=weight.words.byteswap()))

    monkeypatch.setattr(tensor_types, "_pack_four_bit_blocks", pack_with_bytes_swapped)
    assert_check_fails("gguf", {"quantize": 4}, "_proj")


def test_a_4_bit_base_with_the_adapter_merged_in_as_well(assert_check_fails, adapter, monkeypatch):
    source = open_source(str(adapter))
    monkeypatch.setattr(gguf_writer, "merged_tensors", lambda request: merged_tensors(replace(request, source=source)))
    assert_check_fails("gguf", PAIR, "_proj")


def test_a_gguf_adapter_with_a_wrong_alpha(assert_check_fails, monkeypatch):
    add = gguf.GGUFWriter.add_float32
    monkeypatch.setattr(gguf.GGUFWriter, "add_float32", lambda writer, key, value: add(writer, key, 1.1 * value))
    assert_check_fails("gguf-adapter", {}, "_proj")


def test_a_base_that_does_not_name_its_adapter(assert_check_fails, monkeypatch):
    monkeypatch.setattr(gguf_writer, "file_checksum", lambda _: "another")
    assert_check_fails("gguf", PAIR, "does not name its adapter")


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [({"rope.freq_base": 550.0}, "rope"), ({"attention.head_count_kv": 2}, "head_count_kv")],
)
def test_gguf_with_a_wrong_header(wrong, cause, assert_check_fails, monkeypatch):
    """The check fails even where it is misled in the same way as the writer."""
    for module in (gguf_writer, gguf_check):
        monkeypatch.setattr(module, "header_settings", lambda layout: header_settings(layout) | wrong)
    assert_check_fails("gguf", {}, cause)


def test_a_wrong_config_beside_4_bit_weights(assert_check_fails, monkeypatch):
    plant_in_mlx_config(monkeypatch, {"rms_norm_eps": 1e-3})
    assert_check_fails("mlx", {"quantize": 4}, "config")


def test_wrong_stop_tokens(assert_check_fails, monkeypatch):
    def write_wrong_stop_tokens(_, folder):
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 9]}))

    monkeypatch.setattr(hf, "write_generation_config", write_wrong_stop_tokens)
    assert_check_fails("hf", {}, "stop")


def test_a_wrong_tokenizer(assert_check_fails, monkeypatch):
    save = Tokenizer.save

    def save_without_merges(tokenizer, folder, *others):
        save(tokenizer, folder, *others)
        tokenizer_json = json.loads((folder / "tokenizer.json").read_text())
        tokenizer_json["model"]["merges"] = []
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer_json))

    monkeypatch.setattr(Tokenizer, "save", save_without_merges)
    assert_check_fails("hf", {}, "tokenizer")


def test_files_that_the_library_reads_otherwise(assert_check_fails, monkeypatch):
    pytest.importorskip("mlx_lm")
    plant_in_mlx_config(monkeypatch, {"rope_traditional": True})
    assert_check_fails("mlx", {}, "in mlx-lm")
