"""The manual's examples run, with tiny models in place of the named ones, and its reference is complete."""

import json
import re
import shlex
import socket
import subprocess
from pathlib import Path

import huggingface_hub
import pytest

from macft.recipe import KEYS
from macft.serving.worker import Worker
from tests.support import facts, runs, samples, tiny
from tests.support.released import public_surface
from tests.support.shipped import shipped_job, write_csvs

ROOT = Path(__file__).parent.parent
WALK_THROUGHS = [
    ROOT / "README.md",
    *(ROOT / "docs" / f"{name}.md" for name in ("walk-through", "five-jobs", "preferences", "rewards", "python")),
]


@pytest.fixture
def stand_ins(tmp_path, monkeypatch, llama):
    """The files that the pages name, and a tiny model for each Hub id."""
    models = {"SmolLM2": llama}
    for name, recipe in {
        "Llama-2": "llama2-chat",
        "Mistral": "mistral-chat",
        "xlm-roberta": "xlmr-sentiment",
        "phi-2": "phi2-quotes",
    }.items():
        (tmp_path / name).mkdir()
        models[name] = shipped_job(recipe, tmp_path / name)[0]
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda repo, **_: next(m for name, m in models.items() if name in repo)
    )
    write_csvs(tmp_path / "tweets")
    for name in ("documents.csv", "new.csv"):
        (tmp_path / name).write_text((tmp_path / "tweets" / "train.csv").read_text())
    for name, rows in {
        "chats": samples.chats(12),
        "tickets": samples.multilabelled(16),
        "pairs": samples.pairs(12),
    }.items():
        samples.write_rows(tmp_path / f"{name}.jsonl", rows)
    pairs = [{"question": row["messages"][0]["content"], "answer": "Aye."} for row in tiny.corpus()[:12]]
    facts.write_csv(tmp_path / "answers.csv", pairs)
    (tmp_path / "quotes.txt").write_text("\n\n".join(row["messages"][1]["content"] for row in tiny.corpus()[:20]))
    (tmp_path / "words.txt").write_text("love\ntime\n")


def served(command, request, monkeypatch):
    """Runs the server on a free port until it has answered the page's curl command."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    asking, take_a_turn = [], Worker.take_a_turn

    def until_answered(worker):
        words = [*shlex.split(request.replace("8080", port)), "--silent", "--noproxy", "*"]
        asking[:] = asking or [subprocess.Popen(words, stdout=subprocess.PIPE)]
        if asking[0].poll() is not None:
            raise KeyboardInterrupt
        take_a_turn(worker)

    monkeypatch.setattr(Worker, "take_a_turn", until_answered)
    outcome = runs.macft_cli(*shlex.split(command)[1:], "--port", port)
    assert outcome.status == 130, outcome.err
    return json.loads(asking[0].communicate()[0])


@pytest.mark.slow_except("README.md")
@pytest.mark.parametrize("page", WALK_THROUGHS, ids=lambda page: page.name)
def test_the_examples_run(page, stand_ins, hub, monkeypatch):
    blocks, names, ran = re.findall(r"```(sh|python|yaml)\n(.*?)```", page.read_text("utf-8"), re.DOTALL), {}, 0
    for language, code in blocks:
        if language == "python":
            exec(code, names)
            ran += 1
        elif language == "yaml":
            Path(re.match(r"# (\S+)", code)[1]).write_text(code)
        for line in code.splitlines() if language == "sh" else []:
            if line.startswith("macft serve"):
                (request,) = (code for _, code in blocks if code.startswith("curl "))
                assert served(line, request, monkeypatch)["choices"][0]["message"]["role"] == "assistant"
            elif command := re.search(r"(?:^|&& )macft (.*)", line):
                outcome = runs.macft_cli(*shlex.split(command[1], comments=True))
                assert outcome.status == 0, f"{line}\n{outcome.err}"
                ran += 1
    assert ran >= 2


def test_the_reference_names_every_key_command_and_flag():
    recipe, commands = ((ROOT / "docs" / f"{name}.md").read_text("utf-8") for name in ("recipe", "commands"))
    rows = re.findall(r"^\| `([\w.]+)` \| (.*?) \| (.*) \|$", recipe, re.MULTILINE)
    assert rows == [(key, default_of(field), field.description) for key, field in KEYS.items()]
    sections = dict(re.findall(r"^## (macft \w+)\n(.*?)(?=^## |\Z)", commands, re.MULTILINE | re.DOTALL))
    flags = {name: set(found) - {"--json"} for name, found in public_surface().items() if name.startswith("macft ")}
    assert {name: set(re.findall(r"--[a-z][a-z-]*", text)) - {"--json"} for name, text in sections.items()} == flags


def default_of(field):
    return "required" if field.is_required() else "" if field.default is None else f"`{str(field.default).lower()}`"


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
