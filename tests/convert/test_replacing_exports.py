"""An export over an earlier one, which stays whole for as long as the new one may still fail."""

import errno
from pathlib import Path

import pytest

import macft
from macft import files
from tests.support import oracle, runs


@pytest.fixture
def adapter(llama, monkeypatch):
    monkeypatch.setattr("macft.convert.export.verify", lambda *_: {})
    return oracle.saved(oracle.random_source(llama), Path("adapter"))


@pytest.mark.parametrize(("out", "users_file"), [("out", None), ("out", "out/notes.txt"), ("out/chat.gguf", None)])
def test_the_earlier_export_stays_until_the_new_one_is_on_the_disk(out, users_file, adapter, monkeypatch):
    macft.export(adapter, to="gguf", out=out, quantize=4, separate_adapter=True)
    if users_file:
        Path(users_file).write_text("mine")
    earlier = runs.contents(Path("out"))

    def flush(path):
        if path.suffix == ".gguf" and path.is_file():
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files, "flush", flush)
    with pytest.raises(macft.MacftError, match="unharmed"):
        macft.export(adapter, to="gguf", out=out, overwrite=True)
    assert runs.contents(Path("out")) == earlier


def test_the_earlier_folder_is_deleted_only_once_the_new_one_is_in_its_place(adapter, monkeypatch):
    macft.export(adapter, to="peft", out="out")
    remove = files.remove_tree
    was_in_place = []

    def watched(path):
        was_in_place.append(Path("out/macft.json").is_file())
        remove(path)

    monkeypatch.setattr(files, "remove_tree", watched)
    macft.export(adapter, to="peft", out="out", overwrite=True)
    assert set(was_in_place) == {True}
    assert not list(Path().glob(".partial-*"))


def test_ctrl_c_between_the_two_renames_brings_the_earlier_folder_back(adapter, monkeypatch):
    macft.export(adapter, to="peft", out="out")
    earlier = runs.contents(Path("out"))
    rename = Path.rename

    def interrupted(path, target):
        if target.name == "out" and "-old-" not in path.name:
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        macft.export(adapter, to="mlx-adapter", out="out", overwrite=True)
    assert runs.contents(Path("out")) == earlier
