"""A model has one spec, which its weights share, and which reads no more than it is asked for."""

import shutil
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

import macft
from macft.adapters.adapter import ROWS
from macft.adapters.methods import with_token_rows
from macft.adapters.source import open_source
from macft.errors import MacftError
from macft.models.base import open_model
from macft.models.embedding_changes import EmbeddingChanges, MatrixChange
from macft.models.weights.tensor_files import StoredTensor, read_tensors, write_tensors
from tests.support import oracle
from tests.support.damage import edit_json
from tests.support.machines import MLX, needs_mlx

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
IS_TIED = {"another head": False, "an equal head": True, "only the head": True, "no head": True}


@pytest.fixture
def with_tied_config(llama, tmp_path):
    """Makes a model whose config says that it is tied, and whose file holds one of the cases in `IS_TIED`."""

    def make(stored):
        folder = shutil.copytree(llama, tmp_path / "base")
        tensors = read_tensors(folder / "model.safetensors")
        if stored == "an equal head":
            tensors[HEAD] = tensors[EMBEDDING]
        elif stored == "only the head":
            del tensors[EMBEDDING]
        elif stored == "no head":
            del tensors[HEAD]
        write_tensors(folder / "model.safetensors", tensors)
        edit_json(folder / "config.json", tie_word_embeddings=True)
        return folder

    return make


@pytest.mark.parametrize("stored", IS_TIED)
@pytest.mark.parametrize("new_tokens", [[], ["<new>"]], ids=["as published", "with new tokens"])
def test_a_model_and_its_weights_have_one_spec(stored, new_tokens, with_tied_config):
    model = open_model(str(with_tied_config(stored))).with_new_tokens(new_tokens, "")
    spec = model.spec
    assert spec.tie_word_embeddings == IS_TIED[stored]

    for weights in (model.weights(), model.weights(4), model.weights(4).as_stored):
        assert weights.spec is spec
        assert (HEAD in weights) != IS_TIED[stored]
    assert model.spec is spec
    with pytest.raises(FrozenInstanceError):
        spec.tie_word_embeddings = not IS_TIED[stored]


def test_the_estimate_for_a_hub_model_gives_way_to_its_weights_spec(with_tied_config, hub):
    hub.add_commit("main", with_tied_config("another head"))
    model = open_model("owner/model")
    copy = replace(model)
    estimate = model.spec
    parameters = estimate.parameters
    assert estimate.is_estimate and estimate.tie_word_embeddings and model.files.needs_download()

    spec = model.weights().spec
    assert model.spec is spec and copy.spec is spec and copy.weights().spec is spec
    assert not spec.is_estimate and not spec.tie_word_embeddings
    assert spec.parameters == parameters  # So `quantize: auto` chooses alike before and after.


def test_the_trained_rows_of_a_head_that_overrules_the_config_are_saved(with_tied_config, hub, tmp_path):
    base = with_tied_config("another head")
    source = oracle.random_source(base)
    model = source.model.with_new_tokens(["<new>"], "")
    adapter = with_token_rows(source.adapter, model, True, model.weights())
    trained_rows = adapter.tensors[f"lm_head.{ROWS}"]
    trained_rows += 1
    folder = oracle.saved(replace(source, model=model, adapter=adapter), tmp_path / "adapter")

    hub.add_commit("main", base)  # There, the adapter is read before the base's weights can be compared.
    for base_name in (str(base), "owner/model"):
        weights = open_source(str(folder), base_name).model.weights()
        np.testing.assert_array_equal(weights.weight(HEAD, np.array(adapter.tokens)), trained_rows)


def saved_with_a_new_token(base, folder):
    source = oracle.random_source(base)
    model = source.model.with_new_tokens(["<new>"], "")
    adapter = with_token_rows(source.adapter, model, True, model.weights())
    return oracle.saved(replace(source, model=model, adapter=adapter), folder)


def test_new_tokens_are_refused_for_peft_where_it_would_tie_the_stored_head(with_tied_config, hub, tmp_path, capsys):
    base = with_tied_config("another head")
    adapter = saved_with_a_new_token(base, tmp_path / "adapter")
    hub.add_commit("main", base)
    for base_name in (base, "owner/model"):
        with pytest.raises(MacftError, match=r"stores an lm_head that differs.*Export to hf.*--base MODEL"):
            macft.export(adapter, to="peft", out="out", base=base_name)
    assert "Written" not in capsys.readouterr().err


@pytest.mark.parametrize(("stored", "warns"), [("another head", True), ("no head", False)])
def test_a_run_says_if_peft_would_misread_its_adapter(stored, warns, with_tied_config, train, capsys):
    train(model=with_tied_config(stored), new_tokens=["<new>"], train__steps=1)
    assert ("stores an lm_head that differs" in capsys.readouterr().err) == warns


def test_a_larger_vocabulary_is_refused_for_peft_where_resizing_would_tie_the_stored_head(with_tied_config, tmp_path):
    source = oracle.random_source(with_tied_config("another head"))
    embedding = np.pad(source.model.weights().weight(EMBEDDING), [(0, 2), (0, 0)])
    model = source.model.with_embedding_changes(EmbeddingChanges(MatrixChange(embedding)))
    adapter = oracle.saved(replace(source, model=model), tmp_path / "adapter")
    with pytest.raises(MacftError, match="stores an lm_head that differs"):
        macft.export(adapter, to="peft", out="out")


def test_both_ways_out_of_the_refusal_for_peft_pass_their_checks(with_tied_config, tmp_path):
    pytest.importorskip("peft")
    base = with_tied_config("another head")
    adapter = saved_with_a_new_token(base, tmp_path / "adapter")
    assert macft.export(adapter, to="hf", out="merged").check["library"] == "transformers"

    untied = shutil.copytree(base, tmp_path / "untied")
    edit_json(untied / "config.json", tie_word_embeddings=False)
    assert macft.export(adapter, to="peft", out="out", base=untied).check["library"] == "peft"


@pytest.mark.parametrize("new_tokens", [[], ["<new>"]], ids=["as published", "with new tokens"])
def test_a_plan_reads_no_values_to_settle_tying(new_tokens, with_tied_config, chats, monkeypatch):
    base = with_tied_config("an equal head")
    # With that name, nothing looks at the embedding to see whether the end token was trained.
    base = base.rename(base.with_name("base-instruct"))
    monkeypatch.setattr(StoredTensor, "read_into", None)
    recipe = {"model": base, "data.train": chats, "new_tokens": new_tokens, "machine": MLX}
    assert macft.plan(recipe, hardware="m2-16gb").peak_bytes


@needs_mlx
def test_an_mlx_adapter_says_that_mlx_lm_would_ignore_the_stored_head(with_tied_config, tmp_path, capsys):
    adapter = oracle.saved(oracle.random_source(with_tied_config("another head")), tmp_path / "adapter")
    macft.export(adapter, to="mlx-adapter", out="out")
    assert "mlx-lm ignores the base's own lm_head" in capsys.readouterr().err
