"""A file that grows survives a kill at any moment, and is never taken from the user."""

import pytest

from macft.errors import MacftError
from macft.ownership.growing_file import GrowingFile, growing_file
from tests.support.runs import contents


def add_two(path):
    with growing_file(path, []) as output:
        output.add("one\n", {"done": 1})
        output.add("twö\n", {"done": 2})


@pytest.mark.parametrize("written", [0, 3, 5])
def test_an_addition_that_was_cut_short_is_completed_once(written, tmp_path, monkeypatch):
    path = tmp_path / "rows.jsonl"

    def killed(_, content):
        with path.open("ab") as file:
            file.write(content[:written])
        raise KeyboardInterrupt

    with growing_file(path, []) as output, monkeypatch.context() as patch:
        output.add("one\n", {"done": 1})
        patch.setattr(GrowingFile, "_append", killed)
        with pytest.raises(KeyboardInterrupt):
            output.add("twö\n", {"done": 2})
    for _ in range(2):
        with growing_file(path, []) as output:
            assert (output.state, path.read_text("utf-8")) == ({"done": 2}, "one\ntwö\n")


@pytest.mark.parametrize("edited", ["one\n", "", "One\ntwö\n", "one\ntwö\nmine\n"])
def test_an_edited_file_is_the_users(edited, tmp_path):
    add_two(tmp_path / "rows.jsonl")
    (tmp_path / "rows.jsonl").write_text(edited, "utf-8")
    before = contents(tmp_path)
    with pytest.raises(MacftError, match="has been edited"):
        add_two(tmp_path / "rows.jsonl")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["rows.jsonl", ".rows.jsonl.macft.json", ".rows.jsonl.macft.lock"])
def test_a_file_that_macft_did_not_write_stays(name, tmp_path):
    (tmp_path / name).write_text('{"format": 1}')
    with pytest.raises(MacftError, match=name):
        add_two(tmp_path / "rows.jsonl")
    assert contents(tmp_path) == {name: b'{"format": 1}'}


def test_starting_over_loses_nothing_until_there_is_something_new(tmp_path):
    path = tmp_path / "rows.jsonl"
    add_two(path)
    with growing_file(path, []) as output:
        output.start_over()
        assert path.read_text("utf-8") == "one\ntwö\n"
        output.add("new\n", {})
    assert path.read_text() == "new\n"


def test_nobody_else_may_write_meanwhile(tmp_path):
    path = tmp_path / "rows.jsonl"
    with growing_file(path, []) as output:
        with pytest.raises(MacftError, match="Another command is writing"):
            add_two(path)
        path.write_text("mine\n")
        with pytest.raises(MacftError, match="has been edited"):
            output.add("one\n", {})
    assert path.read_text() == "mine\n"
