"""Training on images and using the result, as a user does."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import macft
from macft import MacftError
from macft.runs.metrics_log import read_metrics
from tests.support import machines, runs, tiny_vision
from tests.support.pictures import IMAGE, data_url, encoded, save_pictures, text
from tests.support.runs import macft_cli
from tests.support.samples import user, write_rows
from tests.support.tiny_vision import picture

COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220)}


@pytest.fixture
def colours(tmp_path):
    """A table of images with a question that only the image answers."""
    folder = tmp_path / "data"
    folder.mkdir()
    lines = ["image,question,answer"]
    for number in range(12):
        name = list(COLOURS)[number % 2]
        Image.blend(Image.new("RGB", (40, 24), COLOURS[name]), picture(number), 0.2).save(folder / f"{number}.png")
        lines.append(f"{number}.png,Colour?,{name}")
    (folder / "rows.csv").write_text("\n".join(lines))
    return folder / "rows.csv"


@pytest.fixture
def train_on(train, tiny_vision_model):
    def run(rows, *arguments, **changes):
        settings = {"model": tiny_vision_model(), "data__train": rows, "data__image_size": 16, "data__valid": 0.34}
        return train(*arguments, **settings | changes)

    return run


def stock_answer(folder, content, images):
    processor = tiny_vision.reference_processor(folder)
    prompt = processor.apply_chat_template([user(content)], add_generation_prompt=True)
    inputs = processor(text=[prompt], images=[images], add_special_tokens=False, return_tensors="pt")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    with torch.no_grad():
        tokens = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.tokenizer.decode(tokens).strip()


@pytest.mark.slow_except("idefics3")
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3", "gemma4"])
def test_a_prompt_with_images_is_answered_as_in_transformers(family, tiny_vision_model, machine, tmp_path):
    folder = tiny_vision_model(family)
    first, second = save_pictures(tmp_path, 2)
    expected = stock_answer(folder, [IMAGE, IMAGE, text("Which?")], [first, second])
    swapped = stock_answer(folder, [IMAGE, IMAGE, text("Which?")], [second, first])
    with macft.load(folder, machine=machine) as model:
        assert model.generate("Which?", images=["0.png", second], max_tokens=6).strip() == expected
        prompts = [
            "Which?",
            "<image><image>Which?",
            [user([IMAGE | {"image": "0.png"}, {"image": second}, text("Which?")])],
        ]
        images = [[np.asarray(second), encoded(first)], [Path("0.png"), data_url(second)], None]
        answers = model.generate_all(prompts, images=images, max_tokens=6)
    assert [answer.strip() for answer in answers] == [swapped, expected, expected]

    words = ["generate", folder, "Which?", "--image", "0.png", "--image", "1.png", "--max-tokens", 6, "--json"]
    assert macft_cli(*words, *runs.machine_words(machine)).json["text"].strip() == expected


def test_a_prompt_that_cannot_be_used_is_refused_before_the_weights_load(tiny_vision_model, llama, tmp_path):
    save_pictures(tmp_path, 1)
    macft_cli("generate", llama, "What?", "--image", "0.png").refused("(llama)")
    macft_cli("generate", tiny_vision_model(), "What?", "--image", "gone.png").refused("no image file gone.png")
    macft_cli("generate", tiny_vision_model(), "--image", "0.png", "--data", "a.csv").refused("--image", "--data")
    model = macft.load(tiny_vision_model())
    with pytest.raises(MacftError, match="is a URL"):
        model.generate("What?", images="https://example.invalid/0.png")
    with pytest.raises(MacftError, match="image part with no image"):
        model.generate([user([IMAGE, text("What?")])])
    with pytest.raises(MacftError, match="2 prompts and 1"):
        model.generate_all(["What?", "Why?"], images=["0.png"])
    assert model._session._engine is None


@pytest.mark.slow
def test_a_run_learns_from_its_images_and_is_used_wherever_it_is(train_on, colours, machine, tmp_path):
    settings = {"train__steps": 30, "train__batch_size": 8, "train__eval_every": 30, "train__max_new_tokens": 6}
    run = train_on(colours, machine, report=True, train__learning_rate=0.007, train__score="exact", **settings)
    words = runs.machine_words(machine)
    answers = macft_cli("generate", run, "--data", colours, "--out", "a.csv", "--json", *words).json["answers"]
    assert [answer["text"] for answer in answers] == list(COLOURS) * 6
    assert macft_cli("eval", run, "--data", colours, "--score", "exact", "--json", *words).json["score"] == 1

    page = (run / "report.html").read_text()
    assert len(re.findall(r'<img [^>]*src="data:image/jpeg', page)) >= 3
    assert "&lt;image&gt;" not in page and "<pre>Colour?</pre>" in page

    valid_loss = read_metrics(run)[-1]["valid_loss"]
    shutil.rmtree(colours.parent)
    moved = run.rename(tmp_path / "moved")
    evaluated = macft_cli("eval", moved, "--score", "exact", "--max-tokens", 8, "--json", *words).json
    assert (evaluated["score"], evaluated["loss"]) == (1, pytest.approx(valid_loss, abs=1e-4))
    compared = macft_cli("compare", moved, "--max-tokens", 8, "--json", *words).json["answers"]
    assert [answer["tuned"] for answer in compared] == [answer["expected"] for answer in compared]


@pytest.mark.slow
def test_a_classifier_learns_from_its_images(train_on, colours, machine):
    colours.write_text(colours.read_text().replace("question,answer", "label").replace("Colour?,", ""))
    run = train_on(colours, machine, train__steps=30, train__learning_rate=0.01)
    labels = list(COLOURS) * 6
    words = runs.machine_words(machine)
    predictions = macft_cli("predict", run, colours, "--out", "a.csv", "--json", *words).json["predictions"]
    assert [prediction["label"] for prediction in predictions] == labels
    assert '"0.png"' in Path("a.csv").read_text()
    with macft.load(run, machine=machine) as model:
        images = [Image.open(colours.parent / f"{number}.png") for number in range(2)]
        for given in (images, [{"image": f"data/{n}.png"} for n in range(2)], list(map(data_url, images))):
            assert [prediction["label"] for prediction in model.predict(given)] == labels[:2]
        assert model.predict("data/1.png")[0]["label"] == "blue"
        assert model.evaluate()["accuracy"] == 1
        with pytest.raises(MacftError, match="holds images"):
            model.embed(colours)
    colours.unlink()
    assert len(macft_cli("predict", run, colours.parent, "--json", *words).json["predictions"]) == 12


@pytest.mark.slow
@pytest.mark.parametrize("task", ["dpo", "orpo", "kto", "grpo", "regress"])
def test_each_task_trains_on_the_images_and_alike_on_both_backends(task, train_on, colours):
    def rows(shift):
        for number in range(12):
            right, wrong = list(COLOURS)[:: 1 - 2 * (number % 2)]
            row = {"image": f"{(number + shift) % 12}.png", "prompt": "Colour?"}
            if task == "regress":
                yield row | {"score": number / 7}
            elif task in ("dpo", "orpo"):
                yield row | {"chosen": right, "rejected": wrong}
            else:
                yield row | {"completion": right, "label": number % 3 > 0}

    settings = {"task": task, "train__steps": 3, "data__valid": "none"}
    if task == "grpo":
        Path("rewards.py").write_text("def odd(answer, row):\n    return sum(answer.encode()) % 7\n")
        settings |= {"reward": "rewards.py:odd", "train__group_size": 3, "train__max_new_tokens": 3}
    as_given = write_rows(colours.with_name("a.jsonl"), list(rows(0)))
    first, *others = [train_on(as_given, machine, **settings) for machine in machines.MACHINES.values()]
    assert all(runs.adapter_gap(other, first) < 0.02 for other in others)
    shifted = write_rows(colours.with_name("b.jsonl"), list(rows(1)))
    assert runs.adapter_gap(train_on(shifted, **settings), first) > 0.04


@pytest.mark.slow
def test_a_run_resumes_on_the_same_images_only(train_on, colours, machine, tmp_path):
    whole = train_on(colours, machine)
    with pytest.raises(KeyboardInterrupt):
        train_on(colours, machine, callback=runs.stop_at(2), output=tmp_path / "broken")
    moved = shutil.copytree(colours.parent, tmp_path / "moved") / colours.name
    picture(99).save(colours.with_name("0.png"))
    with pytest.raises(MacftError, match=r"the content of data\.(train|valid) has changed"):
        train_on(colours, machine, output=tmp_path / "broken")
    runs.assert_same_run(train_on(moved, machine, output=tmp_path / "broken"), whole, machine)


@pytest.mark.slow
def test_a_run_from_before_images_were_read_resumes_without_them(train_on, colours, tmp_path):
    train_on = partial(train_on, data__valid="none")
    whole = train_on(colours, data__image_column="none")
    output = tmp_path / "broken"
    with pytest.raises(KeyboardInterrupt):
        train_on(colours, callback=runs.stop_at(2), output=output, data__image_column="none")
    with pytest.raises(MacftError, match=r"data\.image_column was none"):
        train_on(colours, output=output)

    record = json.loads((output / "run.json").read_text())
    del record["images"], record["settings"]["data.image_column"], record["settings"]["data.image_size"]
    (output / "run.json").write_text(json.dumps(record))
    with pytest.raises(KeyboardInterrupt):
        train_on(colours, callback=runs.stop_at(4), output=output)
    runs.assert_same_run(train_on(colours, output=output), whole, machines.TORCH)


@pytest.mark.slow
def test_a_reward_gets_embedded_images_and_its_run_resumes(train_on, tmp_path):
    lines = [
        "def odd(answer, row):",
        "    image = row['image']",
        "    read = getattr(image, 'read', None) or image.tobytes",
    ]
    Path("rewards.py").write_text("\n".join([*lines, "    return sum(read() + answer.encode()) % 3"]))
    settings = {"task": "grpo", "reward": "rewards.py:odd", "train__group_size": 2, "train__max_new_tokens": 2}
    settings |= {"train__steps": 2, "data__valid": "none", "output": tmp_path / "run"}

    def rows():
        return [{"prompt": "What?", "image": image} for image in (picture(0), encoded(picture(1)))]

    first_rows = rows()
    with pytest.raises(KeyboardInterrupt):
        train_on(first_rows, callback=runs.stop_at(1), **settings)
    assert len(runs.steps_of(train_on(rows(), **settings))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("adapts_tower", [False, True])
def test_an_image_that_changes_during_a_run_is_never_trained_on(adapts_tower, train_on, colours, tmp_path, monkeypatch):
    settings = {"lora__vision": adapts_tower, "train__save_every": 1, "data__valid": "none"}
    whole = train_on(colours, **settings)
    monkeypatch.setenv("MACFT_CACHE", str(tmp_path / "no features yet"))
    originals = {path: path.read_bytes() for path in colours.parent.glob("*.png")}

    def replace_images(record):
        if record["step"] == 2:
            for path in originals:
                picture(99).save(path)

    try:
        train_on(colours, callback=replace_images, output=tmp_path / "disturbed", **settings)
        assert not adapts_tower  # A frozen tower may have encoded them all by then.
    except MacftError as error:
        assert "has changed since it was first read" in str(error)
        for path, content in originals.items():
            path.write_bytes(content)
        train_on(colours, output=tmp_path / "disturbed", **settings)
    runs.assert_same_run(tmp_path / "disturbed", whole, machines.TORCH)


def test_macft_data_counts_the_images_and_shows_each_by_name(tiny_vision_model, colours):
    words = ["data", f"model={tiny_vision_model()}", f"data.train={colours}", "data.valid=none"]
    summary = macft_cli(*words, "--json").json
    assert summary["images"] == {"distinct": 12, "rows": 12, "tokens": 240, "most_tokens": 20, "largest": [40, 24]}
    assert summary["examples"][0]["images"][0]["name"] == "0.png"
    printed = macft_cli(*words).out
    assert "[0.png, 40×24, 20 tokens]" in printed and "<image>" not in printed
