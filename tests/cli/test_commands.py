"""The commands, run as a user runs them."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
import yaml

import macft
from macft.backends import choice
from macft.recipe_files import load_recipe, shipped_recipes
from tests.support import oracle, runs
from tests.support.shipped import shipped_job


def test_help_and_version_import_no_framework():
    for flag, expected in (("--help", "macft train quickstart"), ("--version", f"macft {macft.__version__}")):
        ended = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "macft", flag], capture_output=True, text=True, check=True
        )
        imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
        assert expected in ended.stdout
        assert not imported & {"torch", "mlx", "transformers", "numpy"}


@pytest.mark.slow
def test_piped_output_is_one_json_object_and_plain_progress(llama, chats):
    process = runs.start_macft("train", f"model={llama}", f"data.train={chats}", "train.steps=2", "--json")
    out, err = process.communicate(timeout=120)
    assert {"output", "backend", "device", "steps", "metrics"} <= json.loads(out).keys()
    starts = ("Task:", "Training with", "Validation", "Step", "Done", "Adapter:", "Report:", "Next:", "  macft ")
    starts += ("loss ", "perplexity ", "general_loss ", "Warning: ", "Reading the model", "The adapter is saved")
    assert [line for line in err.splitlines() if not line.startswith(starts)] == []
    assert "\x1b" not in err
    assert "macft generate runs/" in err


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["lora.rnak=8"], "Did you mean lora.rank?"),
        (["epochs=2"], "Did you mean train.epochs?"),
        (["lora.rank=0"], "lora.rank cannot be '0'"),
        (["lora.targets=qproj"], "Did you mean q_proj?"),
        (["lora.layers=9"], "2 layers"),
        (["quantize=7"], "Unknown quantize value '7'"),
        (["train.learning_rate=nan"], "train.learning_rate"),
        (["train.class_weights=balanced"], "classifiers only"),
        (["train.patience=2", "data.valid=none"], "needs validation"),
        (["data.valid=1.5"], "between 0 and 1"),
        (["data.train=chat.jsonl"], "Did you mean chats.jsonl?"),
        (["data.chat_template=fancy"], "plain-tools"),
        (["model=./nowhere"], "no folder"),
        (["machine.backend=mlx", "machine.device=cuda"], "no device cuda"),
        (["machine.device=cuda:63"], "nothing to run on"),
        (["machine.memory=lots"], "6GiB"),
        (["task=dpo"], "chosen and rejected"),
        (["output=chats.jsonl"], "is a file"),
        (["oops"], "key=value"),
    ],
)
def test_what_a_user_can_fix_exits_2(words, phrase, llama, chats, tmp_path):
    assert runs.macft_cli("train", f"model={llama}", f"data.train={chats}", *words).refused(phrase)
    assert not list(tmp_path.glob("runs/*"))


def test_paths_are_relative_to_the_recipe_or_to_the_working_folder(tmp_path):
    (tmp_path / "sub").mkdir()
    recipe = tmp_path / "sub" / "mine.yaml"
    recipe.write_bytes(
        "model: a/b\r\ndata:\r\n  train: t.csv\r\ntrain:\r\n  learning_rate: 1e-4\r\n".encode("utf-8-sig")
    )
    loaded = load_recipe(recipe, ["data.valid=v.csv"])
    assert (loaded.data.train, loaded.data.valid) == (str(tmp_path / "sub" / "t.csv"), str(tmp_path / "v.csv"))
    assert (loaded.model, loaded.output, loaded.train.learning_rate) == ("a/b", str(tmp_path / "runs" / "mine"), 1e-4)
    recipe.write_text("model: a/b\nlora:\n  rank: 4\n  rank: 8\n")
    assert runs.macft_cli("plan", recipe).refused("line 4", "given twice")
    recipe.write_text("a: &a [x, x]\nb: &b [*a, *a]\nmodel: [*b, *b]\n")
    assert runs.macft_cli("plan", recipe).refused("an alias may repeat only a single value")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", shipped_recipes())
def test_each_shipped_recipe_runs_end_to_end(recipe, machine, tmp_path):
    model, data = shipped_job(recipe, tmp_path)
    words = runs.machine_words(machine)
    run = tmp_path / "runs" / recipe
    result = runs.macft_cli(
        "train", recipe, f"model={model}", f"data.train={data}", "train.steps=2", *words, "--json"
    ).json
    if result["task"] == "grpo":
        evaluated = runs.macft_cli("eval", run, "--max-tokens", 16, *words, "--json").json
        assert evaluated["reward"] == pytest.approx(result["metrics"]["valid_reward"])
        assert (run / "report.html").is_file()
        return
    assert (result["backend"], result["output"]) == (machine["backend"], str(run))
    assert (run / "report.html").is_file()
    evaluated = runs.macft_cli("eval", run, *words, "--json").json
    assert evaluated["loss"] == pytest.approx(result["metrics"]["valid_loss"], rel=1e-4)
    if result["task"] in ("classify", "multilabel"):
        assert runs.macft_cli("predict", run, data, *words, "--json").json["predictions"][0]["scores"]
    elif recipe == "smolvlm-tags":
        assert "valid_score" in result["metrics"]
    else:
        compared = runs.macft_cli("compare", run, "--words", "water,captain", "--max-tokens", 3, *words, "--json").json
        assert compared["tuned"]["loss"] < compared["base"]["loss"]
        assert {row["word"] for row in compared["drift"]} == {"water", "captain"}
        assert (run / "compare.png").read_bytes().startswith(b"\x89PNG")


def test_recipes_are_listed_and_copied_with_their_data(tmp_path, llama):
    assert all(name in runs.macft_cli("recipes").out for name in shipped_recipes())
    assert runs.macft_cli("recipes", "quickstart", "--out", "mine/run.yaml").status == 0
    assert runs.macft_cli("data", "mine/run.yaml", f"model={llama}", "--json").json["rows"] == {"train": 58, "valid": 6}
    assert runs.macft_cli("recipes", "smolvlm-tags", "--out", "mine/tags.yaml").status == 0
    assert (tmp_path / "mine" / "data" / "tags" / "48.png").is_file()
    assert runs.macft_cli("recipes", "phi2-quotes", "--out", "mine/run.yaml").refused("exists")
    assert runs.macft_cli("recipes", "quikstart").refused("Did you mean quickstart?")


@pytest.mark.slow
def test_the_schema_accepts_a_resolved_recipe_and_refuses_a_typo(train):
    jsonschema = pytest.importorskip("jsonschema")
    schema = runs.macft_cli("schema").json
    resolved = yaml.safe_load((train() / "recipe.yaml").read_text())
    jsonschema.validate(resolved, schema)
    jsonschema.validate({"model": "a/b", "data": {"train": ["a.csv"]}, "machine": {"memory": "6GiB"}}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(resolved | {"lora": {"rnak": 8}}, schema)


@pytest.mark.slow
def test_generate_chats_and_samples(llama):

    def answer(*words, **options):
        return runs.macft_cli("generate", llama, "--max-tokens", 8, "--json", *words, **options).json["text"]

    history = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": answer("Hi")},
        {"role": "user", "content": "a=b"},
    ]
    assert answer(stdin="Hi\n\na=b\n") == macft.load(llama).generate(history, max_tokens=8)
    sampled = [answer("Hi", "--temperature", 1, "--seed", seed) for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]


@pytest.mark.slow
def test_embed_gives_transformers_hidden_states_before_and_after(train, llama, machine, tmp_path):
    run = train()
    (tmp_path / "words.txt").write_text("ocean\n\nFair winds\n")
    (tmp_path / "placed.csv").write_text("word,text\nwinds,Fair winds to ye\n")
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    for flags, adapter in (([], run / "adapter"), (["--untuned"], None)):
        stock = oracle.stock_model(llama, adapter)
        with torch.no_grad():
            states = [
                stock(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states[-1][0]
                for text in ("ocean", "Fair winds")
            ]
        for file, expected in (
            ("words.txt", [rows.mean(0) for rows in states]),
            ("placed.csv", [states[1][len(tokenizer("Fair").input_ids) :].mean(0)]),
        ):
            embedded = runs.macft_cli(
                "embed", run, file, "--out", "x.npy", "--overwrite", "--json", *flags, *runs.machine_words(machine)
            ).json
            assert embedded["shape"] == [len(expected), 128]
            np.testing.assert_allclose(np.load("x.npy"), torch.stack(expected), atol=1e-4)


def test_doctor_names_the_device_and_why():
    diagnosis = runs.macft_cli("doctor", "--json").json
    first = next(name for name, verdict in diagnosis["considered"].items() if verdict.startswith("available"))
    assert first == f"{diagnosis['backend']} on {diagnosis['device'].partition(':')[0]}"
    assert "Hub login" in runs.macft_cli("doctor").out


@pytest.mark.parametrize(
    ("translated", "cause", "fix"), [("1", "Rosetta", "arm64 Python"), ("", "Intel Mac", "conda-forge")]
)
def test_doctor_explains_a_mac_with_no_backend(translated, cause, fix, monkeypatch, chats, llama):
    monkeypatch.setattr("macft.backends.backend.Backend.is_installed", lambda _: False)
    monkeypatch.setattr(choice, "sys", type("Mac", (), {"platform": "darwin"}))
    monkeypatch.setattr(choice.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(
        choice,
        "subprocess",
        type("Sysctl", (), {"run": lambda *_, **__: subprocess.CompletedProcess([], 0, translated)}),
    )
    diagnosis = runs.macft_cli("doctor", "--json").json
    assert diagnosis["backend"] is None
    assert any(cause in entry["problem"] and fix in entry["fix"] for entry in diagnosis["problems"])
    assert runs.macft_cli("train", f"model={llama}", f"data.train={chats}").refused(cause)
    plan = runs.macft_cli("plan", f"model={llama}", f"data.train={chats}", "--hardware", "m1-8gb", "--json").json
    assert plan["fits"]


def test_doctor_notices_a_cpu_only_torch_beside_an_nvidia_card(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    problems = runs.macft_cli("doctor", "--json").json["problems"]
    assert any("NVIDIA" in entry["problem"] and "CUDA build" in entry["fix"] for entry in problems)


def test_doctor_says_that_pips_torch_for_windows_has_no_cuda(monkeypatch):
    monkeypatch.setattr("macft.backends.torch.backend.sys", type("Windows", (), {"platform": "win32"}))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "On Windows, pip's torch has no CUDA" in runs.macft_cli("doctor").out


@pytest.mark.parametrize(("version", "is_named"), [("13.6.1", True), ("14.0", False), ("26.1", False)])
def test_doctor_names_the_macos_that_mlx_needs(version, is_named, monkeypatch):
    monkeypatch.setattr(choice, "sys", type("Mac", (), {"platform": "darwin"}))
    monkeypatch.setattr(choice.platform, "machine", lambda: "arm64")
    monkeypatch.setattr(choice.platform, "mac_ver", lambda: (version, ("", "", ""), "arm64"))
    assert ("needs macOS 14" in runs.macft_cli("doctor").out) == is_named
