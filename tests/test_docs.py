"""The manual's examples run, with tiny models in place of the named ones, and its reference is complete."""

import json
import re
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import huggingface_hub
import pytest

from macft.recipe import KEYS
from macft.serving.worker import Worker
from tests.support import runs, samples, tiny
from tests.support.question_writer import ask_for_last_words
from tests.support.released import public_surface
from tests.support.shipped import shipped_job, write_csvs

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
REFERENCE = ROOT / "docs" / "reference"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("recipes/**/README.md")])
GUIDES_WITH_COMMANDS = [page for page in sorted(ROOT.glob("docs/guides/*.md")) if "```sh" in page.read_text("utf-8")]
PAGES_TO_RUN = [README, *GUIDES_WITH_COMMANDS, REFERENCE / "python.md"]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.fixture
def stand_ins(tmp_path, monkeypatch, llama, tiny_model, pair_model):
    """Provides the files that the pages name, and a tiny model for each Hub id."""
    models = {"SmolLM2": llama, "Llama-3.1-70B": llama, "distilbert": tiny_model("distilbert")}
    models |= {"ms-marco-MiniLM": pair_model("bert", labels=["LABEL_0"]), "MiniLM": pair_model("bert")}
    for name, recipe in {
        "Llama-2": "llama2-chat",
        "Mistral": "mistral-chat",
        "xlm-roberta": "xlmr-sentiment",
        "phi-2": "phi2-quotes",
        "SmolVLM": "smolvlm-tags",
    }.items():
        (tmp_path / name).mkdir()
        models[name] = shipped_job(recipe, tmp_path / name)[0]

    def download(repo, **_):
        return next(model for name, model in models.items() if name in repo)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)

    # The guides run from the root of a clone, and name its sample data.
    shutil.copytree(ROOT / "recipes" / "data", tmp_path / "recipes" / "data")

    header, *tickets = (ROOT / "recipes" / "data" / "support.csv").read_text().splitlines()
    for name, lines in {"tickets.csv": tickets[:30], "corrected.csv": tickets[:40], "test.csv": tickets[100:]}.items():
        (tmp_path / name).write_text("\n".join([header, *lines]))

    ask_for_last_words(monkeypatch)  # A random model's own questions would all be dropped.

    write_csvs(tmp_path / "tweets")
    for name in ("documents.csv", "new.csv"):
        shutil.copy(tmp_path / "tweets" / "train.csv", tmp_path / name)
    samples.write_rows(tmp_path / "chats.jsonl", samples.chats(12))
    samples.write_rows(tmp_path / "tickets.jsonl", samples.multilabelled(16))
    (tmp_path / "quotes.txt").write_text("\n\n".join(row["messages"][1]["content"] for row in tiny.corpus()[:20]))
    (tmp_path / "words.txt").write_text("love\ntime\n")
    (tmp_path / "messages.txt").write_text("My order is three days late\nI need a copy of my invoice\n")


def served_reply(command, request, monkeypatch):
    """Runs the server on a free port until it has answered the page's curl command, and returns that answer."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    curl_command = [*shlex.split(request.replace("8080", port)), "--silent", "--noproxy", "*"]
    take_a_turn = Worker.take_a_turn
    curl = None

    def until_answered(worker):
        nonlocal curl
        if curl is None:
            curl = subprocess.Popen(curl_command, stdout=subprocess.PIPE)
        if curl.poll() is not None:
            raise KeyboardInterrupt
        take_a_turn(worker)

    with monkeypatch.context() as patch:
        patch.setattr(Worker, "take_a_turn", until_answered)
        outcome = runs.macft_cli(*shlex.split(command)[1:], "--port", port)
    assert outcome.status == 130, outcome.err
    return json.loads(curl.communicate()[0])


@pytest.mark.slow_except("README.md")
@pytest.mark.parametrize("page", PAGES_TO_RUN, ids=lambda page: page.name)
def test_the_examples_run(page, stand_ins, hub, monkeypatch):
    """A block whose first line is a comment with a file's name is saved as that file, as a reader would save it."""
    blocks = CODE_BLOCK.findall(page.read_text("utf-8").replace("\\\n", ""))
    python_names = {}
    examples_run = 0
    for language, code in blocks:
        file_name = re.match(r"# (\S+\.(?:yaml|py))\n", code)
        if file_name:
            Path(file_name[1]).write_text(code)
        elif language == "python":
            exec(code, python_names)
            examples_run += 1
        elif language == "sh":
            for command in re.findall(r"(?:^|&& )(macft .*)", code, re.MULTILINE):
                if command.startswith("macft serve"):
                    (request,) = (code for _, code in blocks if code.startswith("curl "))
                    reply = served_reply(command, request, monkeypatch)
                    if "/v1/classify" in request:
                        assert "abstained" in reply["data"][0]
                    else:
                        assert reply["choices"][0]["message"]["role"] == "assistant"
                else:
                    outcome = runs.macft_cli(*shlex.split(command, comments=True)[1:])
                    assert outcome.status == 0, f"{command}\n{outcome.err}"
                examples_run += 1
    assert examples_run >= 2


def test_the_recipe_page_describes_every_key():
    rows = re.findall(r"^\| `([\w.]+)` \| (.*?) \| (.*) \|$", (REFERENCE / "recipe.md").read_text("utf-8"), re.M)
    assert rows == [(key, default_of(field), field.description) for key, field in KEYS.items()]


def default_of(field):
    if field.is_required():
        return "required"
    if field.default is None:
        return ""
    return f"`{str(field.default).lower()}`"


def test_the_commands_page_names_every_command_and_flag():
    page = (REFERENCE / "commands.md").read_text("utf-8")
    sections = dict(re.findall(r"^## (macft \w+)\n(.*?)(?=^## |\Z)", page, re.MULTILINE | re.DOTALL))
    documented = {name: set(re.findall(r"--[a-z][a-z-]*", text)) - {"--json"} for name, text in sections.items()}
    actual = {name: set(flags) - {"--json"} for name, flags in public_surface().items() if name.startswith("macft ")}
    assert documented == actual


def prose_of(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def links_of(page):
    """Yields the file that each local link points to, and its anchor, which may be empty."""
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        yield target.resolve(), anchor


def anchors_of(page):
    """Returns the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_a_page_and_a_heading():
    broken = []
    for page in PAGES:
        for target, anchor in links_of(page):
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.relative_to(ROOT)} links to {target.name}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links_of(README)}
    assert {page.resolve() for page in PAGES if page != README} <= listed
