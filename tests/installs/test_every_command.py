"""Each command and export format, for each task and method: on the simulated Mac, and with torch alone."""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
import transformers

from macft.cli.app import app
from macft.convert.formats.registry import FORMATS
from macft.data.examples import Examples
from tests.support import oracle, pairs, samples, tagging, tiny
from tests.support.document_files import SCAN, articles, docx, pdf, pdf_line, word_paragraph, write_files
from tests.support.hub_server import TOKEN, Hub
from tests.support.installed import Install
from tests.support.machines import needs_mlx
from tests.support.question_writer import HANDBOOK
from tests.support.sentence_models import library_model, like_qwen3_embedding, saved_by_the_library, search_rows
from tests.support.trackers import offline_records, offline_tracker_variables, values_of

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the simulation is of Metal on Linux")
slow = pytest.mark.slow
TEXTS = ["ocean tides water", "bread tea honey fruit"]
JOBS = {
    "sft": ("llama", samples.chats, []),
    "classify": ("llama", samples.labelled, []),
    "classify with an encoder": ("bert", samples.labelled, []),
    "multilabel": ("llama", samples.multilabelled, []),
    "dpo": ("llama", samples.pairs, []),
    "orpo": ("llama", samples.pairs, ["task=orpo"]),
    "kto": ("llama", samples.rated, ["task=kto"]),
    "grpo": ("llama", samples.chats, ["task=grpo", "reward=f1", "train.group_size=2", "train.max_new_tokens=4"]),
    "distill": ("llama", samples.partly_answered, ["task=distill", "teacher=teacher", "train.max_new_tokens=4"]),
}
METHODS = {
    "lora": [],
    "4-bit lora with new tokens": ["quantize=4", "new_tokens=[<sail>]"],
    "dora": ["method=dora"],
    "full": ["method=full"],
}
QUICK = ("sft", "lora"), ("classify", "full")
CASES = [pytest.param(job, method, marks=() if (job, method) in QUICK else slow) for job in JOBS for method in METHODS]


@pytest.fixture(scope="module")
def stand_in_hub():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(
    scope="module", params=[pytest.param("mac", marks=[needs_mlx, on_linux]), pytest.param("torch", marks=slow)]
)
def install(request, stand_in_hub, tmp_path_factory):
    variables = {"HF_ENDPOINT": stand_in_hub.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
    variables["MACFT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    variables |= offline_tracker_variables(tmp_path_factory.mktemp("trackers"))
    installed = Install(request.param, request.config.getoption(f"--{request.param}-python"), **variables)
    yield installed
    installed.close()


def recipe(model, rows, *more):
    data = samples.write_rows(Path("rows.jsonl"), rows)
    settings = ["data.valid=0.2", "lora.rank=4", "train.steps=3", "train.batch_size=4", "train.learning_rate=2e-3"]
    return [f"model={model}", f"data.train={data}", "output=run", *settings, *more]


def formats_that_hold(method, is_classifier):
    formats = {"peft", "hf"} if is_classifier else set(FORMATS)
    formats -= {"peft", "mlx-adapter", "gguf-adapter"} if method == "full" else set()
    formats -= {"mlx-adapter", "gguf-adapter"} if "new tokens" in method else set()
    return formats - {"gguf-adapter"} if method == "dora" else formats


def stock_outputs(model, sequences):
    with torch.no_grad():
        return np.concatenate([np.atleast_2d(oracle.stock_logits(model, tokens)) for tokens in sequences])


@pytest.mark.parametrize(("job", "method"), CASES)
def test_a_job_from_its_data_to_the_hub(job, method, install, tiny_model, stand_in_hub):
    family, make_rows, settings = JOBS[job]
    base = tiny_model(family)
    words = recipe(base, make_rows(), *settings, *METHODS[method])
    if job == "distill":  # The teacher is a run, since it must have any new tokens too.
        teachers_base = tiny_model(family, num_hidden_layers=3)
        teaching = [f"model={teachers_base}", "task=sft", "teacher=null", "output=teacher"]
        assert install("train", *words, *teaching).status == 0
    labels = install("data", *words, "--json").json["labels"]
    assert install("plan", *words, "--json").json["fits"]
    trained = install("train", *words, "--json").json
    assert (trained["backend"], trained["device"]) == (("mlx", "gpu") if install.kind == "mac" else ("torch", "cpu"))
    assert "<svg" in Path("run/report.html").read_text()

    evaluated = install("eval", "run", "--json").json
    if job != "grpo":
        assert evaluated["loss"] == pytest.approx(trained["metrics"]["valid_loss"], rel=0.02, abs=0.01)
    assert "tuned" in install("compare", "run", "--max-tokens", 2, "--json").json
    Path("texts.txt").write_text("\n".join(TEXTS))
    assert install("embed", "run", "texts.txt", "--out", "vectors.npy", "--json").json["shape"] == [2, 128]
    if labels:
        predictions = install("predict", "run", "texts.txt", "--min-confidence", 0.5, "--json").json["predictions"]
        assert install("audit", "run", "--json").json["rows"][0]["suggested"] is not None
        assert install("compare", "run", "run", "--data", "rows.jsonl", "--json").json["tests"][0]["p_value"] == 1
    else:
        assert install("generate", "run", "Hello", "--max-tokens", 3, "--json").json["finish_reason"]

    for to in FORMATS:
        outcome = install("export", "run", "--to", to, "--out", to, "--dtype", "float32", "--json")
        if to not in formats_that_hold(method, bool(labels)):
            assert outcome.refused() and not Path(to).exists()
            continue
        assert outcome.json["check"]["passed"] and outcome.json["check"]["inputs"]
        assert install("push", to, f"someone/{to}").status == 0
        assert b"## Use" in stand_in_hub.files["README.md"]

    # A Mac cannot ask transformers and PEFT what they make of its exports, so this process does.
    merged = oracle.stock_model("hf", labels=labels)
    valid = Examples.load(Path("run/valid.safetensors"))
    sequences = [valid.sequences(index)[0] for index in range(2)]
    if method != "full":
        adapted = oracle.stock_model(base, "peft", labels, bits=4 if "4-bit" in method else None)
        np.testing.assert_allclose(stock_outputs(merged, sequences), stock_outputs(adapted, sequences), atol=2e-3)
    if job == "sft":
        assert oracle.stock_loss(merged, valid).item() == pytest.approx(evaluated["loss"], rel=0.01)
    if labels:
        logits = torch.tensor(stock_outputs(merged, transformers.AutoTokenizer.from_pretrained("hf")(TEXTS).input_ids))
        scores = [[row["scores"][label] for label in labels] for row in predictions]
        np.testing.assert_allclose(scores, logits.sigmoid() if job == "multilabel" else logits.softmax(1), atol=0.03)


@slow
@pytest.mark.parametrize(("family", "method"), [("modernbert", "full"), ("llama", "4-bit lora with new tokens")])
def test_a_tagger_from_its_data_to_the_hub(family, method, install, tiny_model, stand_in_hub):
    words = recipe(tiny_model(family), tagging.rows(), *METHODS[method])
    assert "/B-PER" in install("data", *words).out
    trained = install("train", *words, "--json").json
    assert install("eval", "run", "--json").json["loss"] == pytest.approx(trained["metrics"]["valid_loss"], rel=0.02)
    assert "f1" in install("compare", "run", "--json").json["tuned"]
    (prediction, *_) = install("predict", "run", "rows.jsonl", "--json").json["predictions"]
    assert len(prediction["tags"]) == len(tagging.rows()[0]["tokens"])

    assert install("export", "run", "--to", "hf", "--out", "hf", "--dtype", "float32", "--json").json["check"]["passed"]
    assert install("push", "hf", "someone/tagger").status == 0
    assert b"token-classification" in stand_in_hub.files["README.md"]
    valid = Examples.load(Path("run/valid.safetensors"))
    logits = stock_outputs(tagging.stock_tagger("hf"), [valid.sequences(index)[0] for index in range(len(valid))])
    targets = torch.tensor(valid.tags[valid.loss_mask]).long()
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits[valid.loss_mask]), targets)
    assert loss.item() == pytest.approx(trained["metrics"]["valid_loss"], rel=0.02)


@slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5_moe_text", ["quantize=4", "lora.experts=true"]),
        ("nemotron_h", []),
        ("gpt_oss", []),
        ("gemma4_text", ["quantize=8"]),
        ("glm4_moe_lite", []),
        ("gpt_neox", []),
        ("mistral", ["quantize=4", "machine.stream=true"]),
        ("llama", ["lora.layers=1", "lora.dropout=0.1", "train.steps=8"]),
        ("llama", ["machine.device=cpu", "machine.compile=false"]),
    ],
    ids=str,
)
def test_each_kind_of_model_trains_answers_and_exports(family, settings, install, tiny_model):
    words = recipe(tiny_model(family), samples.chats(), *settings)
    trained = install("train", *words, "--json").json
    assert trained["metrics"]["valid_loss"] < trained["start"]["valid_loss"]
    assert len(install("generate", "run", "--data", "rows.jsonl", "--max-tokens", 3, "--json").json["answers"]) == 24
    assert install("export", "run", "--to", "hf", "--out", "hf", "--json").json["check"]["passed"]


@slow
@pytest.mark.parametrize(
    ("job", "to", "bits"),
    [("sft", "mlx", 4), ("sft", "gguf", 4), ("dpo", "mlx", 8), ("grpo", "gguf", 8)],
)
def test_quantized_exports(job, to, bits, install, llama):
    _, make_rows, settings = JOBS[job]
    trained = install("train", *recipe(llama, make_rows(40), "quantize=4", *settings), "--json").json
    Path("rows.jsonl").unlink()
    check = install("export", "run", "--to", to, "--quantize", bits, "--out", "out", "--json").json["check"]
    assert check["checked_on"] == "validation rows" and check["tuning_survived"] > 0.8
    assert check["kl_divergence"] < check["base_kl_divergence"]
    if job != "grpo":
        assert check["metrics"]["loss"]["run"] == pytest.approx(trained["metrics"]["valid_loss"], rel=0.02)


@slow
def test_a_separate_adapter(install, llama):
    assert install("train", *recipe(llama, samples.chats(), "quantize=4")).status == 0
    assert install("export", "run", "--to", "gguf", "--quantize", 4, "--separate-adapter", "--out", "out").status == 0
    assert sorted(path.name for path in Path("out").iterdir()) == ["macft.json", "model-lora.gguf", "model.gguf"]


@slow
def test_a_sweep_is_extended_compared_and_served(install, llama):
    words = recipe(llama, samples.chats())
    first, second = (run["output"] for run in install("sweep", *words, "--try", "seed=0,1", "--json").json["runs"])
    assert install("train", *words, f"output={first}", "train.steps=5", "--extend", "--json").json["steps"] == 5
    assert len(install("compare", first, second, "--json").json["runs"]) == 2
    assert [run["status"] for run in install("runs", Path(first).parent, "--json").json["runs"]] == ["finished"] * 2
    assert install("clean", second, "--yes", "--json").json["bytes"] > 0
    Path("answer.json").write_text(json.dumps({"enum": ["yes", "no"]}))
    answer = install("generate", second, "Hello", "--schema", "answer.json", "--json").json["text"]
    assert json.loads(answer) in ("yes", "no")
    expected = install("generate", second, "Hello", "--max-tokens", 4, "--json").json["text"]
    request = {"model": Path(second).name, "messages": [samples.user("Hello")], "max_tokens": 4}
    with install.start("serve", second, "--port", 0, "--allow-host", "webui.test", stderr=subprocess.PIPE) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line)))
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                assert served_choice(client, request)["message"]["content"] == expected
                assert_parameters_are_followed(client, request)
                assert client.get("/models", headers={"Host": "webui.test"}).status_code == 200
                assert client.get("/models", headers={"Host": "other.test"}).status_code == 403
        finally:
            server.terminate()


@slow
def test_a_folder_of_documents_in_every_format(install, llama, request):
    files = articles(4) | {"a.html": "<p>Moon</p>", "b.pdf": pdf([pdf_line("Sun", 700)]), "scan.pdf": pdf([SCAN])}
    folder = write_files(Path("docs"), files | {"c.docx": docx(word_paragraph("Rain"))})
    words = [f"model={llama}", "data.max_length=64", "train.steps=3", "output=run", "--json"]
    source = folder
    expected_rows = 7
    if install.kind == "torch" and request.config.getoption("--torch-python"):  # That wheel lacks the data extra.
        assert install("data", f"data.train={folder}", *words).refused("pip install lxml mammoth pypdfium2")
        source = folder / "*.md"
        expected_rows = 4
    assert install("data", f"data.train={source}", *words).json["rows"]["train"] == expected_rows
    trained = install("train", f"data.train={source}", *words).json
    evaluated = install("eval", "run", "--json").json
    assert evaluated["loss"] == pytest.approx(trained["metrics"]["valid_loss"], rel=0.02)


def handbook_for(install):
    """The wheel for torch is installed without the data extra, which HTML needs."""
    if install.kind == "mac":
        return HANDBOOK
    return shutil.copytree(HANDBOOK, "handbook", ignore=shutil.ignore_patterns("*.html"))


@slow
def test_a_model_that_is_tuned_on_documents_and_chats_is_still_a_chat_model(install, llama):
    words = recipe(llama, samples.chats())
    words.append(f"data.train=[{{path: {handbook_for(install)}, repeat: 0.5}}, {{path: rows.jsonl, repeat: 2}}]")
    documents, chats = install("data", *words, "data.max_length=128", "--json").json["sources"]
    assert documents["rows"]["valid"] == 0 < chats["rows"]["valid"]
    assert documents["share"] + chats["share"] == pytest.approx(1)
    trained = install("train", *words, "data.max_length=128", "--json").json
    assert trained["sources"][1]["measures"]["loss"] == trained["measures"]["loss"]

    assert install("export", "run", "--to", "hf", "--out", "hf", "--dtype", "float32").status == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained("hf")
    assert tokenizer.chat_template == transformers.AutoTokenizer.from_pretrained(llama).chat_template
    prompt = tokenizer.apply_chat_template([samples.user("Hello")], add_generation_prompt=True, return_tensors="pt")
    answer = oracle.stock_model("hf").generate(**prompt, max_new_tokens=4, do_sample=False)
    expected = tokenizer.decode(answer[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    assert install("generate", "run", "Hello", "--max-tokens", 4, "--json").json["text"].strip() == expected.strip()
    request = {"model": "run", "messages": [samples.user("Hello")], "max_tokens": 4}
    with install.start("serve", "run", "--port", 0, stderr=subprocess.PIPE) as server:
        try:
            url = next(filter(None, (re.search(r"http://\S+", line) for line in server.stderr)))[0]
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                assert served_choice(client, request)["message"]["content"].strip() == expected.strip()
        finally:
            server.terminate()


def served_choice(client, request):
    return client.post("/chat/completions", json=request).raise_for_status().json()["choices"][0]


def assert_parameters_are_followed(client, request):
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["yes", "no"]}}}
    choice = served_choice(client, request | {"response_format": response_format, "max_tokens": 20})
    assert json.loads(choice["message"]["content"]) in ("yes", "no")

    def entries(**parameters):
        return served_choice(client, request | {"logprobs": True} | parameters)["logprobs"]["content"]

    for entry in entries(top_logprobs=2):
        assert 0 > entry["logprob"] == entry["top_logprobs"][0]["logprob"] >= entry["top_logprobs"][1]["logprob"]

    # The bias leaves two tokens to choose from, and one of them is so far ahead that only a penalty brings the other.
    first, second = tiny.byte_level_tokenizer().convert_tokens_to_ids(["a", "b"])
    biased = {"logit_bias": {str(first): 100, str(second): 80}, "max_tokens": 20}
    assert {entry["token"] for entry in entries(**biased)} == {"a"}
    assert {entry["token"] for entry in entries(**biased, frequency_penalty=2, presence_penalty=2)} == {"a", "b"}
    # One of these begins with a token of the prompt, and the other cannot.
    assert entries(repetition_penalty=0.01)[:1] != entries(repetition_penalty=100)[:1]


@slow
def test_a_run_is_logged_to_both_trackers(install, llama):
    outcome = install("train", *recipe(llama, samples.chats(), "wandb=tuning", "mlflow=tuning"), "--json")
    assert "has stopped" not in outcome.err
    loss = pytest.approx(outcome.json["metrics"]["valid_loss"])

    (log,) = Path(install.environment["WANDB_DIR"]).glob("wandb/offline-run-*/*.wandb")
    updates = [values_of(record.summary.update) for record in offline_records(log)]
    assert [update["final/valid_loss"] for update in updates if "final/valid_loss" in update] == [loss]
    store = install.environment["MLFLOW_TRACKING_URI"].removeprefix("sqlite:///")
    with closing(sqlite3.connect(store)) as database:
        assert database.execute("SELECT value FROM metrics WHERE key = 'final/valid_loss'").fetchall() == [(loss,)]


@slow
def test_questions_are_written_and_counted(install, llama):
    """A random model finishes none of them."""
    words = [handbook_for(install), "--model", llama, "--out", "questions.jsonl", "--json"]
    words += ["--per-passage", 2, "--max-tokens", 12]
    written = install("questions", *words).json
    assert written["rows"] + written["dropped"] == 2 * written["passages"] > 0
    assert install("questions", *words).json == written


@slow
def test_replay_and_the_general_loss(install, llama):
    words = recipe(llama, samples.chats(), "train.replay=0.25", "train.max_new_tokens=4", "quantize=4")
    answers = install("plan", *words, "--json").json["replay"]["answers"]
    assert install("train", *words, "--json").json["measures"]["general_loss"]["rows"] == 32
    assert len(Path("run/replay-answers.jsonl").read_bytes().splitlines()) == answers > 0
    assert "A general answer" in Path("run/report.html").read_text()


def test_the_commands_that_need_no_model(install):
    """On the Mac, the self-check passes although its Command Line Tools are stale."""
    report = install("doctor", "--check", "--json").json
    assert [check["name"] for check in report["checks"] if not check["passed"]] == []
    assert ("mlx is not installed" in json.dumps(report)) == (install.kind == "torch")
    assert ("torch is not installed" in json.dumps(report)) == (install.kind == "mac")
    assert "quickstart" in install("recipes").out
    assert "lora" in json.loads(install("schema").out)["properties"]


def test_no_command_is_left_out():
    source = Path(__file__).read_text()
    names = [command.name or command.callback.__name__ for command in app.registered_commands]
    assert [name for name in names if not re.search(rf'install(\.start)?\("{name}"', source)] == []


@slow
@needs_mlx
@on_linux
def test_the_mac_learns_the_same_with_its_blocks_compiled(llama, request):
    losses = []
    for kind in ("mac", "mac-compiled"):
        installed = Install(kind, request.config.getoption("--mac-python"))
        words = recipe(llama, samples.chats(), "quantize=4", "machine.dtype=float32", f"output={kind}")
        losses.append(installed("train", *words, "--json").json["metrics"]["valid_loss"])
        installed.close()
    assert "compile: true" in Path("mac-compiled/recipe.yaml").read_text()
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@slow
@pytest.mark.parametrize(("family", "settings"), [("bert", []), ("mpnet", ["machine.micro_batch_tokens=128"])], ids=str)
def test_an_embedding_model_from_its_data_to_sentence_transformers(family, settings, install, tiny_model):
    base = saved_by_the_library(
        tiny_model(family), Path("base").absolute(), ("mean", "max"), ("Tanh",), prompts={"query": "Q: "}
    )
    words = recipe(base, search_rows(20), *settings)
    assert install("data", *words, "--json").json["examples"][0]["labels"] == ["query"]
    assert install("plan", *words, "--json").json["fits"]
    trained = install("train", *words, "--json").json
    assert trained["task"] == "embed" and "rank 1" in Path("run/report.html").read_text()
    evaluated = install("eval", "run", "--out", "ranks.csv", "--json").json
    assert evaluated["loss"] == pytest.approx(trained["metrics"]["valid_loss"], rel=0.02)
    assert len(Path("ranks.csv").read_text().splitlines()) == 1 + evaluated["rows"]
    assert "ndcg" in install("compare", "run", "--json").json["base"]

    Path("texts.txt").write_text("\n".join(TEXTS))
    assert install("embed", "run", "texts.txt", "--out", "vectors.npy", "--prompt-name", "query").status == 0
    assert install("export", "run", "--to", "hf", "--out", "hf", "--json").json["check"]["passed"]
    np.testing.assert_allclose(np.load("vectors.npy"), library_model("hf").encode_query(TEXTS), atol=0.02)


@slow
def test_a_decoders_embeddings_go_to_gguf(install):
    base = like_qwen3_embedding(Path("base").absolute())
    assert install("train", *recipe(base, search_rows(8)), "--json").json["task"] == "embed"
    check = install("export", "run", "--to", "gguf", "--quantize", "8", "--out", "search.gguf", "--json").json["check"]
    assert check["inputs"] and check["tuning_survived"] > 0.8


@slow
@pytest.mark.parametrize(
    ("job", "family", "make_rows"), [("regress", "llama", pairs.scored_pairs), ("rerank", "bert", pairs.search_rows)]
)
def test_scores_from_the_data_to_the_model_cards_snippet(
    job, family, make_rows, install, pair_model, stand_in_hub, capsys
):
    words = recipe(
        pair_model(family),
        make_rows(),
        "machine.dtype=float32",
        f"task={job}",
        *(["data.label_column=price"] if job == "regress" else []),
    )
    assert install("data", *words, "--json").json["task"] == job
    assert install("plan", *words, "--json").json["fits"]
    trained = install("train", *words, "--json").json
    assert "Worst mistakes" in Path("run/report.html").read_text()
    compared = install("compare", "run", "machine.dtype=float32", "--json").json
    assert compared["tuned"]["loss"] == pytest.approx(trained["metrics"]["valid_loss"], rel=1e-3)
    assert compared["base"]["loss"] == pytest.approx(trained["start"]["valid_loss"], rel=1e-3)

    samples.write_rows(Path("new.jsonl"), [{"text": "Your text", "text_pair": "Its pair"}])
    (prediction,) = install("predict", "run", "new.jsonl", "machine.dtype=float32", "--json").json["predictions"]
    assert install("export", "run", "--to", "hf", "--out", "hf", "--json").json["check"]["passed"]
    assert install("push", "hf", "someone/scores").status == 0
    card = stand_in_hub.files["README.md"].decode()
    assert ("pipeline_tag: text-ranking" in card) == (job == "rerank")

    shutil.copytree("hf", "someone/scores")  # The folder stands in for downloading it.
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {})
    (value,) = eval(capsys.readouterr().out).values()
    np.testing.assert_allclose(value, prediction["value"], rtol=1e-4)
