"""Downloading, with the real huggingface-hub client against a stand-in server."""

import json
import shutil

import huggingface_hub
import pytest

import macft
from macft.adapters.source import open_source
from macft.models.base import open_model
from macft.models.weights import tensor_files
from macft.models.weights.tensor_files import read_tensors, write_shards
from tests.support.hub_server import conversion


def checksum(name):
    return open_model(str(name)).weights().checksum


@pytest.fixture
def pickled(hub, llama, tmp_path):
    """The commit of a repository that has only pickled weights."""
    folder = shutil.copytree(llama, tmp_path / "pickled")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    earlier = hub.add_commit("main", folder)
    return earlier, hub.add_commit("main", folder, earlier)


def test_only_an_open_conversion_of_the_current_commit_is_used(hub, pickled, llama, tiny_model):
    (earlier, current) = pickled
    other = tiny_model(dtype="float16")
    for number, (parent, status, author) in enumerate(
        [(current, "closed", "SFconvertbot"), (earlier, "open", "SFconvertbot"), (current, "open", "stranger")], 1
    ):
        hub.add_commit(f"refs/pr/{number}", other, parent)
        hub.discussions.append(conversion(number, status, author))
    with pytest.raises(macft.MacftError, match="pickled"):
        checksum("owner/model")
    hub.add_commit("refs/pr/4", llama, current)
    hub.discussions.append(conversion(4, "open"))
    assert checksum("owner/model") == checksum(llama)


def test_a_conversion_is_found_again_offline(hub, pickled, llama, monkeypatch):
    hub.add_commit("refs/pr/1", llama, pickled[1])
    hub.discussions.append(conversion(1, "open"))
    expected = macft.load("owner/model").generate("Hello", max_tokens=3)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert macft.load("owner/model").generate("Hello", max_tokens=3) == expected
    assert not open_model("owner/model").files.needs_download()


@pytest.mark.parametrize("has_old_shards", [False, True])
def test_a_stale_index_does_not_decide_what_is_downloaded(has_old_shards, hub, llama, tmp_path, monkeypatch):
    folder = shutil.copytree(llama, tmp_path / "model")
    monkeypatch.setattr(tensor_files, "_SHARD_BYTES", 600_000)
    write_shards(folder, ((name, -value) for name, value in read_tensors(llama / "model.safetensors").items()), "pt")
    for path in [] if has_old_shards else folder.glob("model-*"):
        path.unlink()
    hub.add_commit("main", folder)
    assert checksum("owner/model") == checksum(llama)


@pytest.mark.slow
@pytest.mark.parametrize("revision", ["v1", "refs/pr/3"])
def test_a_revision_is_trained_and_found_again(revision, hub, llama, tiny_model, train):
    hub.add_commit(revision, llama)
    hub.add_commit("main", tiny_model(dtype="float16"))
    assert checksum(f"owner/model@{revision}") == checksum(llama) != checksum("owner/model")
    run = train(model=f"owner/model@{revision}", train__steps=1)
    config = json.loads((run / "adapter" / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/model", revision)
    macft.export(run, to="mlx-adapter", out="exported")
    assert open_source("exported").model.weights().checksum == checksum(llama)


def test_a_revision_that_is_not_there(hub, llama):
    hub.add_commit("main", llama)
    with pytest.raises(macft.MacftError, match="no branch, tag or commit named v2"):
        open_model("owner/model@v2")


@pytest.mark.parametrize("lacks", ["trainer_state.json", "chat_template.jinja"])
def test_offline_only_the_files_that_bear_on_the_model_must_be_cached(lacks, hub, llama, tmp_path, monkeypatch):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "trainer_state.json").write_text("{}")
    hub.add_commit("main", folder)
    huggingface_hub.snapshot_download("owner/model", ignore_patterns=lacks)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    if lacks == "trainer_state.json":
        assert checksum("owner/model") == checksum(llama)
    else:
        with pytest.raises(macft.MacftError, match=lacks):
            open_model("owner/model")
