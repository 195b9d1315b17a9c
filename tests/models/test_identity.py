"""The right weights are read, and a base that has changed is noticed."""

import json
import os
import shutil
import time

import gguf
import numpy as np
import pytest

import macft
from macft.models.base import open_model
from macft.models.weights import tensor_files
from macft.models.weights.tensor_files import read_tensors, write_shards, write_tensors
from tests.support import oracle, runs, samples, tiny
from tests.support.damage import LONGER, edit_json, interrupted
from tests.support.libraries import in_mlx_lm, logits_of
from tests.support.machines import needs_mlx

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def base(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "base")


def change_last_value(folder):
    """In place, and with its time of change put back."""
    path = folder / "model.safetensors"
    status = path.stat()
    tensor = tensor_files.list_tensors(path)[DOWN]
    with path.open("r+b") as file:
        file.seek(tensor.offset + 4 * np.prod(tensor.shape) - 4)
        file.write(np.float32(0.5).tobytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "weights": change_last_value,
    "rms_norm_eps": lambda folder: edit_json(folder / "config.json", rms_norm_eps=1e-3),
    "rope_parameters": lambda folder: edit_json(folder / "config.json", rope_parameters={"rope_theta": 9000.0}),
}


@pytest.mark.slow
@pytest.mark.parametrize("named", CHANGES)
def test_a_changed_base_is_refused_on_resume_and_wherever_the_adapter_is_used(named, train, base, tmp_path):
    finished = train(model=base)
    run = interrupted(train, tmp_path / "run", model=base)
    exported = macft.export(finished, to="mlx-adapter", out="exported").out
    CHANGES[named](base)
    with pytest.raises(macft.MacftError, match=f"model has changed.*{named}"):
        train(model=base, output=run, **LONGER)
    other = shutil.copytree(base, tmp_path / "other")
    for source in (finished, finished / "adapter", exported):
        for flags in ([], ["--base", other]):
            assert runs.macft_cli("generate", source, "Hello", *flags).refused("not the base", named)
    assert runs.macft_cli("export", finished, "--to", "hf", "--out", "out", "--base", other).refused("not the base")


@pytest.mark.slow
def test_a_base_that_is_only_saved_again_is_the_same(train, base, tmp_path, monkeypatch):
    run = interrupted(train, tmp_path / "run", model=base)
    monkeypatch.setattr(tensor_files, "_SHARD_BYTES", 600_000)
    macft.export(base, to="hf", out="again")
    edit_json(tmp_path / "again" / "config.json", use_cache=False, transformers_version="9", rope_parameters=None)
    assert len(runs.steps_of(train(model=tmp_path / "again", output=run, **LONGER))) == 12
    assert macft.load(run, base=base).generate("Hello", max_tokens=2)


@pytest.mark.slow
def test_another_base_is_pointed_out_where_it_may_be_meant(train, base, capsys):
    run = train(model=base)
    packed = macft.export(base, to="mlx", out="packed", quantize=8).out
    assert (
        macft.load(run, base=packed).generate("Hello", max_tokens=2) and "cannot be compared" in capsys.readouterr().err
    )
    change_last_value(base)
    train(model=base, lora__init=run)
    assert "not the one that lora.init was trained on" in capsys.readouterr().err


def test_a_model_is_read_for_its_checksums_once(base, monkeypatch):
    time.sleep(0.05)
    first = open_model(str(base)).weights().checksum
    with monkeypatch.context() as patch:
        patch.setattr(tensor_files, "file_checksum", None)
        assert open_model(str(base)).weights().checksum == first
    change_last_value(base)
    assert open_model(str(base)).weights().checksum != first


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["another head", "an equal head", "only the head"])
def test_a_tied_config_beside_a_stored_head_gives_what_transformers_does(stored, base, machine, tmp_path):
    tensors = read_tensors(base / "model.safetensors")
    if stored == "an equal head":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    if stored == "only the head":
        del tensors["model.embed_tokens.weight"]
    write_tensors(base / "model.safetensors", tensors)
    edit_json(base / "config.json", tie_word_embeddings=True)
    source = oracle.random_source(base)
    examples = oracle.random_examples([12], shared=0)
    adapter = oracle.saved(source, tmp_path / "adapter")
    expected = oracle.stock_logits(oracle.stock_model(base, adapter), examples.tokens).detach().numpy()
    with oracle.Harness(source, machine) as harness:
        np.testing.assert_allclose(harness.logits(examples), expected[:-1][examples.loss_mask[1:]], atol=1e-4)

    macft.export(adapter, to="hf", out="hf")
    np.testing.assert_allclose(logits_of("hf"), logits_of(base, adapter), atol=1e-4)
    macft.export(adapter, to="gguf", out="out.gguf")
    names = [tensor.name for tensor in gguf.GGUFReader("out.gguf").tensors]
    assert ("output.weight" in names) == (stored == "another head")
    if machine["backend"] == "mlx":
        macft.export(adapter, to="mlx", out="mlx")
        np.testing.assert_allclose(in_mlx_lm("mlx"), logits_of("hf"), atol=1e-4)


@pytest.mark.parametrize("stale", ["shards beside one file", "an index of lost shards", "an earlier set of shards"])
def test_what_an_earlier_save_left_is_not_read(stale, tiny_model, tmp_path, monkeypatch):
    good = tiny_model(tie_word_embeddings=True)
    folder = shutil.copytree(good, tmp_path / "model")
    tensors = read_tensors(good / "model.safetensors")
    index = folder / "model.safetensors.index.json"
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr(tensor_files, "_SHARD_BYTES", 300_000)
    old = {name: 2 * value for name, value in tensors.items()} | {
        "lm_head.weight": -tensors["model.embed_tokens.weight"]
    }
    write_shards(folder, old.items(), "pt")
    old_index = index.read_text()
    old_shards = list(folder.glob("*.safetensors"))
    monkeypatch.setattr(tensor_files, "_SHARD_BYTES", 1 << 30 if stale == "shards beside one file" else 700_000)
    write_shards(folder, tensors.items(), "pt")
    if stale == "an index of lost shards":
        index.write_text(old_index)
        for path in old_shards:
            path.unlink()
    np.testing.assert_array_equal(logits_of(macft.export(folder, to="hf", out="out").out), logits_of(good))
    if stale == "an earlier set of shards":
        index.unlink()
        assert runs.macft_cli("generate", folder, "Hello").refused("several saves")


@pytest.fixture
def two_stops(tmp_path):
    """As Llama 3: only generation_config.json says that the end of a turn ends an answer."""
    tokenizer = tiny.byte_level_tokenizer(("<|im_start|>", "<pad>", "<|end|>", "<|im_end|>", "<|tool|>"))
    folder = tiny.make_model(tmp_path / "two-stops", tokenizer=tokenizer)
    edit_json(folder / "generation_config.json", eos_token_id=[2, 3, 4], temperature=0.6, do_sample=True)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("to", ["hf", pytest.param("mlx", marks=needs_mlx), "gguf"])
def test_exports_keep_the_bases_stop_tokens(to, two_stops, train, tmp_path):
    macft.export(train(model=two_stops), to=to, out="out")
    if to == "gguf":
        fields = gguf.GGUFReader(tmp_path / "out" / "model.gguf").fields
        assert [fields[f"tokenizer.ggml.{name}_token_id"].contents() for name in ("eos", "eot", "eom")] == [2, 3, 4]
        assert 'PARAMETER stop "<|tool|>"' in (tmp_path / "out" / "Modelfile").read_text()
        return
    written = json.loads((tmp_path / "out" / "generation_config.json").read_text())
    assert written["eos_token_id"] == [2, 3, 4] and written["temperature"] == 0.6
    if to == "mlx":
        assert set(pytest.importorskip("mlx_lm").load("out")[1].eos_token_ids) == {2, 3, 4}


def test_a_run_stops_at_the_bases_stop_tokens(two_stops, train, monkeypatch):
    model = macft.load(train(model=two_stops))
    model.generate("Hello", max_tokens=1)
    tokens = iter([40, 41, 4, 42, 2])
    monkeypatch.setattr(model._session.engine.model_runner, "next_tokens", lambda *_: [next(tokens)])
    assert model.generate("Hello") == model._session.source.model.tokenizer.decode([40, 41])


@pytest.mark.slow
def test_lora_init_keeps_the_chat_template(two_stops, train):
    first = train(model=two_stops, data__train=samples.chats())
    second = train(model=two_stops, data__train=samples.chats(), lora__init=first)
    assert [(run / "adapter" / "chat_template.jinja").read_text() for run in (first, second)] == [tiny.CHATML] * 2
