"""sentence-transformers' models: their vectors in macft, macft's results in the library, and what is refused."""

import json
import shutil

import numpy as np
import pytest
from transformers import AutoTokenizer

import macft
from macft.adapters.source import open_source
from macft.convert.verification.contents import CheckFailed, check_tokenizer_and_config
from macft.errors import MacftError
from macft.serving.server import _say_what_embeddings_need
from tests.support import oracle, runs
from tests.support.machines import MACHINES, TORCH, needs_mlx
from tests.support.sentence_models import (
    MEAN_POOLING,
    library_model,
    like_qwen3_embedding,
    saved_by_the_library,
    search_rows,
    with_old_files,
)
from tests.support.tiny import make_config

TEXTS = ["The Sea", "ΟΔΟΣ <CAPS> Σ", " a rope, and a KNOT ", "the tide turns at dawn, " * 30]
PROMPTS = {"query": "Query: ", "document": "A passage says: ", "topic": "Topic: "}
OLD_FLAGS = {"word_embedding_dimension": 128, "pooling_mode_cls_token": True, "pooling_mode_mean_sqrt_len_tokens": True}
MODELS = {
    "old files": lambda tiny, folder: with_capital_token(
        with_old_files(
            tiny("mpnet"), folder, (), OLD_FLAGS, {"prompts": PROMPTS}, do_lower_case=True, max_seq_length=150
        )
    ),
    "dense layers": lambda tiny, folder: saved_by_the_library(
        tiny("roberta"),
        folder,
        ("weightedmean", "max", "cls"),
        ("GELU", "ReLU", "SiLU", "Sigmoid"),
        include_prompt=False,
        prompts=PROMPTS,
        default_prompt_name="topic",
        truncate_dim=32,
    ),
    "Qwen3-Embedding": lambda _, folder: like_qwen3_embedding(folder),
    "chat template": lambda tiny, folder: saved_by_the_library(tiny("qwen3"), folder, "lasttoken", prompts=PROMPTS),
}


def with_capital_token(folder):
    """Gives the tokenizer a special token that `do_lower_case` must leave whole, as it does BERT's [SEP]."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<CAPS>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


def assert_same_vectors(model, library, atol=1e-4):
    np.testing.assert_allclose(model.embed(TEXTS), library.encode(TEXTS), atol=atol)
    np.testing.assert_allclose(model.embed(TEXTS, prompt_name="query"), library.encode_query(TEXTS), atol=atol)
    np.testing.assert_allclose(model.embed(TEXTS, prompt_name="document"), library.encode_document(TEXTS), atol=atol)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_its_run_and_its_exports_give_the_librarys_vectors(kind, tiny_model, train, tmp_path):
    folder = MODELS[kind](tiny_model, tmp_path / "model")
    library = library_model(folder)
    for machine in MACHINES.values():
        assert_same_vectors(macft.load(folder, machine=machine), library)

    run = train(model=folder, data__train=search_rows(8), data__valid="none", train__steps=2)
    tuned = macft.load(run, machine=TORCH)
    assert np.abs(tuned.embed(TEXTS) - library.encode(TEXTS)).max() > 3e-4
    np.testing.assert_allclose(tuned.embed(TEXTS, tuned=False), library.encode(TEXTS), atol=1e-4)
    assert_same_vectors(tuned, library_model(run / "adapter"))
    check = runs.macft_cli("export", run, "--to", "hf", "--out", "hf", "--json").json["check"]
    assert check["library"] == "transformers"
    assert_same_vectors(tuned, library_model(tmp_path / "hf"))
    assert_same_vectors(macft.load("hf", machine=TORCH), library_model(tmp_path / "hf"))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "extra"), [("distilbert", {"method": "full"}), ("llama", {"new_tokens": ["KNOT"]})])
def test_a_plain_base_becomes_a_model_for_the_library_and_goes_to_the_hub(
    family, extra, tiny_model, train, hub, tmp_path
):
    prompts = {"data__query_prompt": "query: ", "data__document_prompt": "passage: ", "data__max_length": 48}
    run = train(model=tiny_model(family), data__train=search_rows(8), train__steps=2, **prompts, **extra)
    tuned = macft.load(run, machine=TORCH)
    assert runs.macft_cli("export", run, "--to", "mlx", "--out", "mlx").refused("embedding model")
    if "method" not in extra:
        assert (
            runs.macft_cli("export", run, "--to", "peft", "--out", "peft", "--json").json["check"]["library"] == "peft"
        )
    for _ in range(2):
        assert runs.macft_cli("export", run, "--to", "hf", "--out", "hf", "--overwrite").status == 0
    library = library_model(tmp_path / "hf")
    assert library.prompts == {"query": "query: ", "document": "passage: "} and library.max_seq_length == 48
    assert_same_vectors(tuned, library)

    assert runs.macft_cli("push", "hf", "someone/search").status == 0
    assert "1_Pooling/config.json" in hub.files and b"SentenceTransformer(repo)" in hub.files["README.md"]
    hub.refs["main"] = "1" * 40
    hub.commits["1" * 40] = (None, hub.files)
    np.testing.assert_allclose(macft.load("someone/search", machine=TORCH).embed(TEXTS), tuned.embed(TEXTS), atol=1e-4)


def test_only_what_was_not_tuned_for_another_task_follows_its_bases_modules(tiny_model, tmp_path):
    base = with_old_files(tiny_model("bert"), tmp_path / "base")
    stored = oracle.saved(oracle.random_source(base), tmp_path / "stored")
    on_plain_base = macft.load(stored, base=tiny_model("bert"), machine=TORCH).embed(TEXTS)
    assert np.array_equal(macft.load(stored, machine=TORCH).embed(TEXTS), on_plain_base)

    foreign = shutil.copytree(stored, tmp_path / "foreign", ignore=shutil.ignore_patterns("macft.json"))
    vectors = macft.load(foreign, machine=TORCH).embed(TEXTS)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert np.abs(vectors - macft.load(base, machine=TORCH).embed(TEXTS)).max() > 1e-3


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"after_pooling": ["LayerNorm"]}, "LayerNorm"),
        ({"after_pooling": ["Dense"]}, "2_Dense/config.json"),
        ({"pooling": MEAN_POOLING | {"pooling_mode": "median"}}, "median"),
        ({"pooling": MEAN_POOLING | {"pooling_mode_attention": True}}, "pooling_mode_attention"),
        ({"query_length": 8}, "query_length"),
        ({"prompts": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({"prompts": {"prompts": ["query: "]}}, "damaged"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(changes, named, tiny_model, tmp_path):
    with pytest.raises(MacftError, match=named):
        macft.load(with_old_files(tiny_model("bert"), tmp_path / "model", **changes))


def test_a_pickled_dense_layer_and_a_path_outside_the_model_are_refused(tiny_model, tmp_path):
    folder = with_old_files(tiny_model("bert"), tmp_path / "model", ["Dense"])
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense" / "config.json").write_text(json.dumps({"in_features": 128, "out_features": 4}))
    (folder / "2_Dense" / "pytorch_model.bin").touch()
    with pytest.raises(MacftError, match="pickled"):
        macft.load(folder)
    (folder / "modules.json").write_text((folder / "modules.json").read_text().replace("2_Dense", "../2_Dense"))
    with pytest.raises(MacftError, match="outside"):
        macft.load(folder)


def test_a_prompt_is_chosen_by_name(tiny_model, tmp_path):
    prompts = {"prompts": {"query": "query: ", "passage": "passage: "}}
    model = macft.load(with_old_files(tiny_model("bert"), tmp_path / "model", prompts=prompts), machine=TORCH)
    assert np.array_equal(model.embed(["sea"], prompt_name="document"), model.embed(["passage: sea"]))
    with pytest.raises(MacftError, match="Did you mean query"):
        model.embed(["sea"], prompt_name="querry")
    with pytest.raises(MacftError, match="Only an embedding model"):
        macft.load(tiny_model("bert")).embed(["sea"], prompt_name="query")


def update_json(path, changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("qwen3", {"use_bidirectional_attention": True}),
        ("qwen2", {"is_causal": False}),
    ],
)
def test_a_decoder_that_attends_in_both_directions_is_refused_in_any_family(family, changes, tmp_path):
    make_config(family).save_pretrained(tmp_path / "model")
    update_json(tmp_path / "model" / "config.json", changes)
    with pytest.raises(MacftError, match=f"both directions .{next(iter(changes))}"):
        macft.load(tmp_path / "model")


def test_a_models_own_code_and_an_end_token_that_is_not_added_are_pointed_out(llama, tmp_path, capsys):
    folder = with_old_files(llama, tmp_path / "model", pooling={"pooling_mode": "lasttoken"})
    macft.load(folder, machine=TORCH).embed(["sea"])
    assert "Note" not in capsys.readouterr().err
    update_json(folder / "config.json", {"auto_map": {"AutoModel": "modeling.Bidirectional"}})
    update_json(folder / "tokenizer_config.json", {"add_eos_token": True})
    macft.load(folder, machine=TORCH).embed(["sea"])
    notices = capsys.readouterr().err
    assert "trust_remote_code" in notices and "add_eos_token" in notices


def test_a_table_says_when_its_passages_or_whole_texts_are_not_what_is_embedded(tiny_model, tmp_path, capsys):
    model = macft.load(with_old_files(tiny_model("bert"), tmp_path / "model"), machine=TORCH)
    model.embed(search_rows(2), prompt_name="query")
    assert "Note" not in capsys.readouterr().err
    model.embed(search_rows(2), prompt_name="document")
    assert "data.text_column=positive" in capsys.readouterr().err
    model.embed([{"word": "sea", "text": "the sea"}])
    assert "without this model's pooling" in capsys.readouterr().err


def test_a_server_says_that_requests_need_a_prompts_name(tiny_model, tmp_path, capsys):
    for name, prompts in (("plain", {}), ("prompted", PROMPTS)):
        folder = with_old_files(tiny_model("bert"), tmp_path / name, prompts={"prompts": prompts})
        _say_what_embeddings_need({name: open_source(str(folder))})
        assert ("prompt_name" in capsys.readouterr().err) == bool(prompts)


def test_an_export_whose_tokenizer_loses_the_end_token_fails_its_check(tmp_path):
    folder = like_qwen3_embedding(tmp_path / "model")
    exported = shutil.copytree(folder, tmp_path / "exported")
    update_json(exported / "tokenizer.json", {"post_processor": None})
    with pytest.raises(CheckFailed, match="other special tokens"):
        check_tokenizer_and_config(open_source(str(folder)), open_source(str(exported)))


@needs_mlx
def test_mpnets_relative_positions_fall_into_transformers_buckets():
    import torch
    from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

    from macft.backends.mlx.layers.encoders import _mpnet_buckets

    positions = torch.arange(512)
    assert np.array_equal(_mpnet_buckets(512), MPNetEncoder.relative_position_bucket(positions - positions[:, None]))
