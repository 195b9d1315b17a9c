"""The real huggingface-hub client, against a stand-in server."""

import re
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import ModelCard

import macft
from macft.convert.formats.registry import FORMATS, format_of_files
from tests.support import oracle, runs, samples
from tests.support.hub_server import TOKEN
from tests.support.machines import needs_mlx


@pytest.mark.slow_except("peft-False-12")
@pytest.mark.parametrize(
    ("to", "classifies", "new_tokens"),
    [
        ("peft", False, 0),
        ("peft", False, 12),  # More than the embedding has spare rows for.
        ("peft", True, 0),
        ("peft", True, 12),
        ("hf", False, 0),
        ("hf", True, 0),
        *(pytest.param(to, False, 0, marks=needs_mlx) for to in ("mlx", "mlx-adapter")),
    ],
)
def test_a_push_is_private_holds_nothing_local_and_its_snippet_runs(
    to, classifies, new_tokens, hub, train, llama, tmp_path, monkeypatch, capsys
):
    hostile = ["```\n# Heading", "<script>x</script>", "'\"\\"]
    rows = {"data__train": samples.labelled(names=hostile)} if classifies else {}
    run = train(new_tokens=[f"<new {n}>" for n in range(new_tokens)], **rows)
    folder = run if to == "peft" else macft.export(run, to=to, out="out").out
    outcome = runs.macft_cli("push", folder, "someone/tuned", "--base", "owner/base", "--json")
    assert outcome.json["url"] == f"{hub.url}/someone/tuned" and hub.private == {"someone/tuned": True}
    secrets = [str(tmp_path.parent), TOKEN, "Tokyo be the capital"]
    assert not any(secret.encode() in content for secret in secrets for content in hub.files.values())

    card = ModelCard(hub.files["README.md"].decode())
    assert card.data.base_model == "owner/base"
    assert card.data.pipeline_tag == ("text-classification" if classifies else "text-generation")
    assert "valid_loss" in card.text and '"lora.rank": 4' in card.text
    assert "<script>" not in card.text and "\n# Heading" not in card.text

    # Folders with the repositories' names stand in for downloading them.
    shutil.copytree(llama, tmp_path / "owner" / "base")
    (tmp_path / "someone" / "tuned").mkdir(parents=True)
    for name, content in hub.files.items():
        (tmp_path / "someone" / "tuned" / name).write_bytes(content)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda repo: repo)
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], {})
    printed = capsys.readouterr().out
    if classifies:
        assert eval(printed) == pytest.approx(macft.load(run).predict("Your text")[0]["scores"], abs=1e-4)
    else:
        assert printed.strip()


@pytest.mark.parametrize("to", FORMATS)
def test_each_format_recognizes_its_own_files_and_lists_them_for_a_push(to, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("macft.convert.export.verify", lambda *_: {})
    adapter = oracle.saved(oracle.random_source(llama), tmp_path / "adapter")
    folder = Path(macft.export(adapter, to=to, out="out").out)
    export_format = FORMATS[to]
    assert format_of_files(sorted(folder.iterdir())) is export_format
    uploaded = {file.name for glob in export_format.upload_globs for file in folder.glob(glob)}
    replaceable = {file.name for file in folder.iterdir() if re.fullmatch(export_format.written_files, file.name)}
    assert uploaded and uploaded == replaceable


def test_failures_are_explained_and_lose_nothing(hub, train, monkeypatch):
    run = train()
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert runs.macft_cli("push", run, "others/tuned").refused("refused", "403")
    hub.private["someone/open"] = False
    assert runs.macft_cli("push", run, "someone/open").refused("is public", "--public")
    hub.drops_commits = True
    assert runs.macft_cli("push", run, "someone/tuned").refused("failed", "try again")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert runs.macft_cli("push", run, "someone/tuned").refused("401", "hf auth login")
    monkeypatch.delenv("HF_TOKEN")
    assert runs.macft_cli("push", run, "someone/tuned").refused("no token", "hf auth login")
    assert not hub.files and before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_a_recipe_checks_the_login_first_and_pushes_last(hub, train, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(macft.MacftError, match="401"):
        patch.setenv("HF_TOKEN", "hf_wrong")
        train(push="someone/tuned", output=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    hub.drops_commits = True
    with pytest.raises(macft.MacftError, match="finished and saved"):
        train(push="someone/tuned", output=tmp_path / "run")
    hub.drops_commits = False
    run = train(push="someone/tuned", output=tmp_path / "run")
    assert hub.files["adapter_model.safetensors"] == (run / "adapter" / "adapter_model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_second_push_takes_the_first_ones_weights_away(hub, train, monkeypatch):
    run = train()
    with monkeypatch.context() as patch:
        patch.setattr("macft.models.weights.tensor_files._SHARD_BYTES", 600_000)
        sharded = macft.export(run, to="hf", out="sharded").out
    users_files = {".gitattributes": b"*", "onnx/model.onnx": b"mine", "evals.json": b"{}", "q4_k_m.gguf": b"mine"}
    hub.files |= users_files
    others = [macft.export(run, to=to, out=to).out for to in ("hf", "gguf", "gguf-adapter", "peft", "mlx-adapter")]
    others.insert(1, macft.export(run, to="gguf", out="packed", quantize=4, separate_adapter=True).out)
    for folder in map(Path, [sharded, *others, sharded]):
        assert runs.macft_cli("push", folder, "someone/tuned").status == 0
        left = hub.files.keys() - {path.name for path in folder.iterdir()} - users_files.keys()
        assert (
            left <= {"README.md", "tokenizer.json", "tokenizer_config.json"}
            and users_files.items() <= hub.files.items()
        )


def test_an_adapter_is_pushed_beside_a_model_that_macft_did_not_push(hub, train):
    hub.private["someone/tuned"] = True
    hub.files["model.safetensors"] = b"mine"
    assert runs.macft_cli("push", train(), "someone/tuned").status == 0 and hub.files["model.safetensors"] == b"mine"


def test_a_token_that_is_scoped_to_one_repository_can_push_to_it(hub, train):
    run = train()
    hub.scope = "someone/tuned"
    hub.private[hub.scope] = True
    assert runs.macft_cli("push", run, "someone/other").refused("403")
    assert runs.macft_cli("push", run, hub.scope, "--json").json["url"] == f"{hub.url}/someone/tuned"
    assert "adapter_model.safetensors" in hub.files
    hub.private[hub.scope] = False
    assert runs.macft_cli("push", run, hub.scope).refused("is public")
