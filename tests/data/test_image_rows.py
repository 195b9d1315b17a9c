"""Rows with images, in the forms that people have them."""

import base64
import csv
import gc
import socket
import sys
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from macft import MacftError
from macft.data.examples import Examples
from macft.data.images import stored
from macft.inference.data_files.images import rows_of_images
from tests.support.pictures import (
    IMAGE,
    data_url,
    encoded,
    pixels_of,
    read_dataset,
    save_pictures,
    sequences_of,
    text,
    trained_texts,
)
from tests.support.samples import assistant, user, write_rows
from tests.support.tiny_vision import picture

QUESTION = "Which is wider?"
ANSWER = "The first."
NAMES = ["pictures/0.png", "pictures/1.png"]
PAIR = {"question": QUESTION, "answer": ANSWER}


@pytest.fixture
def folder(tmp_path):
    """The data's folder, which is not the working one."""
    save_pictures(tmp_path / "data" / "pictures", 12)
    return tmp_path / "data"


@pytest.fixture
def read(tiny_vision_model, folder):
    """Reads rows from a JSON Lines file beside the pictures, or any other source as it is."""

    def read_source(source, **changes):
        if isinstance(source, list) and isinstance(source[0], dict):
            source = write_rows(folder / "rows.jsonl", source)
        return read_dataset(changes.pop("model", tiny_vision_model()), source, **changes)

    return read_source


def write_table(path, *rows, **options):
    with path.open("w", newline="") as file:
        csv.writer(file, **options).writerows(rows)
    return path


def chat(*parts):
    return {"messages": [user([*parts, text(QUESTION)]), assistant([text(ANSWER)])]}


def every_form(folder):
    contents = [(folder / name).read_bytes() for name in NAMES]
    texts = [base64.b64encode(content).decode() for content in contents]
    urls = [f"data:image/png;base64,{content}" for content in texts]
    (folder / "cafe\u0301.png").write_bytes(contents[0])
    tagged = [{"from": "human", "value": f"<image><image>{QUESTION}"}, {"from": "gpt", "value": ANSWER}]
    return {
        "TRL": chat(IMAGE, IMAGE) | {"images": NAMES},
        "TRL, with texts": {"messages": [user(QUESTION), assistant(ANSWER)], "images": NAMES},
        "TRL, prompt and completion": {"prompt": [user(QUESTION)], "completion": [assistant(ANSWER)], "images": NAMES},
        "indices": chat(IMAGE | {"index": 1, "text": None}, IMAGE | {"index": 0}) | {"images": NAMES[::-1]},
        "LLaMA-Factory": {"conversations": tagged, "images": NAMES},
        "Alpaca": {"instruction": f"<image><image>{QUESTION}", "input": "", "output": ANSWER, "images": NAMES},
        "Axolotl": chat(IMAGE | {"path": NAMES[0]}, IMAGE | {"base64": texts[1]}),
        "Axolotl, with url": chat(IMAGE | {"url": NAMES[0]}, IMAGE | {"url": urls[1]}),
        "Qwen": chat(IMAGE | {"image": (folder / NAMES[0]).as_uri()}, {"image": NAMES[1]}),
        "OpenAI": chat(*[{"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls]),
        "Anthropic": chat(*[IMAGE | {"source": {"type": "base64", "data": content}} for content in texts]),
        "Ollama": {"messages": [user(QUESTION) | {"images": texts}, assistant(ANSWER)]},
        "Ollama, with tags": {"messages": [user(tagged[0]["value"]) | {"images": NAMES}, assistant(ANSWER)]},
        "numbered columns of two forms": PAIR | {"image_1": urls[0], "image_2": NAMES[1]},
        "other letter case": PAIR | {"images": ["CAF\u00c9.png", "Pictures\\1.PNG"]},
        "any name, with Windows paths": PAIR | {"scan": [name.replace("/", "\\") for name in NAMES]},
        "named twice": chat(*[IMAGE | {"image": name} for name in NAMES]) | {"images": NAMES},
        "numbered columns": PAIR | {"Image 10": NAMES[1], "Image 2": NAMES[0], "Image 3": ""},
        "a printed list": PAIR | {"images": str(NAMES)},
        "joined names": PAIR | {"photo": " ; ".join(NAMES)},
        "Windows paths": PAIR | {"images": [name.replace("/", "\\") for name in NAMES]},
        "other accents": PAIR | {"images": ["caf\u00e9.png", NAMES[1]]},
        "absolute paths": PAIR | {"images": [str(folder / name) for name in NAMES]},
        "beside a mask": PAIR | {"images": NAMES, "mask": "pictures/2.png"},
        "beside URLs": PAIR | {"image_url": "https://example.invalid/0.png", "file_name": NAMES},
        "any name": PAIR | {"scan": NAMES},
        "beside their source": PAIR | {"image": urls, "image_url": "https://example.invalid/0.png", "image_id": 7},
    }


def test_every_form_gives_the_same_example(read, folder):
    forms = every_form(folder)
    (expected,) = sequences_of(read([forms["TRL"]]).train)
    assert [image.size for image in expected.images] == [(24, 40), (30, 20)]
    for name, row in forms.items():
        dataset = read([row])
        assert sequences_of(dataset.train) == [expected], name
        assert trained_texts(dataset) == [ANSWER]


def test_tables_and_embedded_images_give_the_same_examples(read, folder):
    rows = [PAIR | {"image": name} for name in NAMES] + [PAIR | {"image": None}]
    expected = read(rows).train
    assert [len(sequence.images) for sequence in sequences_of(expected)] == [1, 1, 0]

    cells = [[row["image"], QUESTION, ANSWER] for row in rows]
    embedded = [{"bytes": (folder / name).read_bytes(), "path": "gone.png"} for name in NAMES] + [None]
    columns = {"question": [QUESTION] * 3, "answer": [ANSWER] * 3, "picture": embedded}
    dataset = datasets.Dataset.from_dict(columns).cast_column("picture", datasets.Image())
    dataset.to_parquet(folder / "rows.parquet")
    dataset.save_to_disk(folder / "saved")
    raw = pd.DataFrame(columns | {"picture": [cell and cell["bytes"] for cell in embedded]})
    raw.rename(columns={"picture": "jpg"}).to_parquet(folder / "raw.parquet")
    sources = [
        write_table(folder / "a.csv", ["Image", "Question", "Answer"], *cells, delimiter=";"),
        write_table(folder / "metadata.csv", ["file_name", "question", "answer"], *cells),
        *(folder / name for name in ("rows.parquet", "raw.parquet", "saved")),
        dataset,
        dataset.to_iterable_dataset(),
        raw,
    ]
    for source in sources:
        assert read(source).train.fingerprint() == expected.fingerprint(), source


@pytest.mark.slow
def test_embedded_images_are_not_held_in_memory(read, folder):
    contents = [encoded(picture(seed, 300, 300), "BMP") for seed in range(40)]
    pd.DataFrame([PAIR | {"image": {"bytes": content}} for content in contents]).to_parquet(folder / "rows.parquet")
    read([PAIR | {"image": NAMES[0]}])
    tracemalloc.start()
    examples = read(folder / "rows.parquet").train
    gc.collect()
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held_bytes < sum(map(len, contents)) / 4
    assert [image.file.read() for image in examples.used_images()] == contents


def test_an_image_may_be_the_whole_prompt(read):
    (expected,) = sequences_of(read([{"messages": [user([IMAGE]), assistant(ANSWER)], "image": NAMES[0]}]).train)
    for column in ("answer", "caption", "text"):
        assert sequences_of(read([{"image": NAMES[0], column: ANSWER, "id": "a b c"}]).train) == [expected]

    row = {"image": NAMES[0], "frage": QUESTION, "answer": ANSWER}
    with pytest.raises(MacftError, match=r"data.prompt_column=frage.*data.prompt_column=image"):
        read([row])
    assert sequences_of(read([row], data__prompt_column="image").train) == [expected]
    skipped = read([PAIR | {"image": NAMES[0]}, PAIR | {"image": NAMES[0], "question": ""}]).reader.skipped
    assert [(entry.line, entry.reason) for entry in skipped] == [(2, "the prompt is empty")]


def test_image_column_chooses_among_columns_or_none(read):
    row = PAIR | {"before_image": NAMES[0], "after_image": NAMES[1]}
    with pytest.raises(MacftError, match="line 1: the columns after_image, before_image each hold an image"):
        read([row])
    both = read([row], data__image_column="before_image,after_image").train
    assert both.fingerprint() == read([PAIR | {"images": NAMES}]).train.fingerprint()
    assert len(read([row], data__image_column="after_image").train.used_images()) == 1

    without = read([row, chat(IMAGE | {"path": NAMES[0]})], data__image_column="none")
    assert without.train.fingerprint() == read([PAIR]).train.fingerprint()
    assert [entry.line for entry in without.reader.skipped] == [2]
    with pytest.raises(MacftError, match="there is no column imge"):
        read([row], data__image_column="imge")


def test_a_column_that_only_speaks_of_images_is_not_read(read):
    row = {"text": "A scanned page.", "source": "gone.png", "file_name": "gone.png", "image": "a cat", "images": 2}
    assert read([row], task="sft").train.images is None


def test_a_column_that_is_known_by_its_cells_is_pointed_out_and_never_passed_over(read, capsys):
    assert len(read([{"file_name": "pictures\\0.png", "text": ANSWER}]).train.used_images()) == 1
    assert "The column file_name is read as images. To go by the text alone" in capsys.readouterr().err
    with pytest.raises(MacftError, match=r"line 1: .*so write pictures/0\.png"):
        read([PAIR | {"scan": "0.png"}])


def test_a_url_in_a_series_of_images_is_not_dropped(read):
    with pytest.raises(MacftError, match="is a URL"):
        read([PAIR | {"image_1": NAMES[0], "image_2": "https://example.invalid/1.png"}])


def test_a_chosen_text_is_taken_alone_beside_urls(read):
    rows = [{"title": "A blue mug.", "image_url": "https://example.invalid/0.png"}]
    assert read(rows, task="sft", data__text_column="title").train.images is None


def test_a_message_may_have_a_single_image(read):
    row = {"messages": [user(QUESTION) | {"image": NAMES[0]}, assistant(ANSWER)]}
    assert read([row]).train.fingerprint() == read([PAIR | {"image": NAMES[0]}]).train.fingerprint()


def test_a_name_that_fits_two_files_is_refused(read, folder):
    picture(0).save(folder / "ab.png")
    if (folder / "AB.png").exists():
        pytest.skip("This disk does not tell letter cases apart.")
    picture(1).save(folder / "AB.png")
    with pytest.raises(MacftError, match=r"It could be any of AB\.png, ab\.png"):
        read([PAIR | {"image": "Ab.png"}])


def test_an_embedded_images_name_does_not_tell_where_it_lay(read, folder):
    content = (folder / NAMES[0]).read_bytes()
    for path in ("/home/ada/scans/0.png", "C:\\Users\\ada\\0.png"):
        table = pd.DataFrame([PAIR | {"image": {"bytes": content, "path": path}}])
        assert [image.short_name for image in read(table).train.used_images()] == ["0.png"]


def test_only_heic_needs_pillow_heif(read, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (folder / "a.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(MacftError, match=r"line 2: .*pip install pillow-heif"):
        read([PAIR | {"image": NAMES[0]}, PAIR | {"image": "a.heic"}])


def test_a_folder_to_answer_leaves_out_hidden_folders(folder):
    save_pictures(folder / ".ipynb_checkpoints", 1)
    assert {Path(row.fields["image"]).parent.name for row in rows_of_images(folder)} == {"pictures"}


def test_each_file_has_its_own_image_column_and_its_own_folder(read, folder):
    first = write_rows(folder / "a.jsonl", [PAIR | {"image": NAMES[0]}])
    second = write_rows(folder / "pictures" / "b.jsonl", [PAIR | {"file_name": "1.png"}])
    expected = read([PAIR | {"image": name} for name in NAMES]).train
    assert read([first, second]).train.fingerprint() == expected.fingerprint()


def test_images_are_found_however_late_they_first_come(read, monkeypatch):
    monkeypatch.setattr("macft.data.reading.shapes.SAMPLE_ROWS", 5)
    rows = [PAIR | {"images": []}] * 60 + [PAIR | {"images": NAMES}]
    assert len(read(rows).train.used_images()) == 2


def test_tags_without_a_column_of_images_are_pointed_out(read, capsys):
    read([PAIR | {"question": "<image>Why?", "pic_id": "0"}])
    assert "set data.image_column" in capsys.readouterr().err
    read([PAIR | {"Image": ""}])
    assert "The column Image is empty" in capsys.readouterr().err


def test_a_folder_for_each_label_is_a_classifiers_data(read, folder):
    with pytest.raises(MacftError, match="a folder for each label"):
        read(folder)
    for number, name in enumerate(["train/cat", "train/dog", "val/cat", "val/dog", "train/.trash"]):
        (folder / "pets" / name).mkdir(parents=True)
        picture(number).save(folder / "pets" / name / "A.JPG")
    dataset = read(folder / "pets", data__valid="auto")
    assert (dataset.labels, dataset.row_counts) == (["cat", "dog"], {"train": 2, "valid": 2})
    assert read(folder / "pets" / "train").train.fingerprint() == dataset.train.fingerprint()


FAULTS = {
    "missing": (PAIR | {"image": "pictures/gone.png"}, "there is no image file"),
    "in a subfolder": (PAIR | {"image": "0.png"}, "so write pictures/0.png"),
    "from the working folder": (PAIR | {"image": "data/pictures/0.png"}, "so write pictures/0.png"),
    "another suffix": (PAIR | {"image": "pictures/0.jpg"}, "Perhaps it is 0.png"),
    "a folder": (PAIR | {"image": "pictures"}, "there is no image file"),
    "too long a name": (PAIR | {"image": "a" * 5000 + ".png"}, "there is no image file"),
    "not an image": (PAIR | {"image": "rows.jsonl"}, "is not an image in a format"),
    "cut short": (PAIR | {"image": "half.png"}, "half.png is damaged"),
    "bad base64": (PAIR | {"image": "data:image/png;base64,@@@@"}, "base64 text is damaged"),
    "a URL": (PAIR | {"image": "https://example.invalid/0.png"}, "is a URL, and macft fetches none"),
    "a URL in a part": (chat(IMAGE | {"url": "http://example.invalid/0"}), "is a URL"),
    "too few images": (chat(IMAGE, IMAGE) | {"image": NAMES[0]}, "2 image parts and 1 image"),
    "too few tags": (PAIR | {"question": "<image>Why?", "image": NAMES}, "1 <image> tag and 2 images"),
    "a tag alone": (PAIR | {"question": "<image>Why?"}, "1 <image> tag and 0 images"),
    "too many": (PAIR | {"image": NAMES * 51}, "102 images, and the limit is 100"),
    "sound": (PAIR | {"image": NAMES[0], "audio": "a.wav"}, "sound or video"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_with_its_line_and_nothing_is_fetched(fault, read, folder, monkeypatch):
    monkeypatch.delattr(socket, "getaddrinfo")
    (folder / "half.png").write_bytes((folder / NAMES[0]).read_bytes()[:1500])
    row, phrase = FAULTS[fault]
    with pytest.raises(MacftError, match=f"rows.jsonl, line 3: .*{phrase}") as refusal:
        read([PAIR | {"image": NAMES[0]}, PAIR | {"image": NAMES[1]}, row])
    assert len(str(refusal.value)) < 600


def test_a_data_set_is_not_left_to_fetch_its_own_urls(read, monkeypatch):
    monkeypatch.delattr(socket, "getaddrinfo")
    dataset = datasets.Dataset.from_list([PAIR | {"image": "https://example.invalid/0.png"}])
    with pytest.raises(MacftError, match=r"line 1: the image https://example.invalid/0.png is a URL"):
        read(dataset.cast_column("image", datasets.Image()))


def test_other_families_and_tasks_refuse_images_by_name(read, llama, tiny_vision_model):
    rows = [PAIR | {"image": NAMES[0]}]
    with pytest.raises(MacftError, match=r"line 1: the column image holds images.*\(llama\).*image_column=none"):
        read(rows, model=llama)
    with pytest.raises(MacftError, match=r"line 1: .*\(llama\)"):
        read([chat(IMAGE | {"path": NAMES[0]})], model=llama)
    assert len(read(rows, model=llama, data__image_column="none").train) == 1
    with pytest.raises(MacftError, match="line 1: it has an image, and task=distill reads none"):
        read(rows, task="distill", teacher=tiny_vision_model())


def test_max_length_never_cuts_an_image(read):
    messages = [user([IMAGE, text("One?")]), assistant("Yes."), user([IMAGE, text("Two?")]), assistant("No.")]
    rows = [{"messages": messages, "images": NAMES}]
    (whole,) = sequences_of(read(rows).train)
    first, second = whole.image_spans()
    for length in range(len(whole.ids) + 1):
        cut = whole.truncated(length)
        assert [key for key in cut.prefix_keys if key < 0] == [key for image in cut.images for key in image.keys]
        assert len(cut.images) == (length >= first.stop) + (length >= second.stop)

    (cut,) = sequences_of(read(rows, data__max_length=second.start + 6).train)
    assert (len(cut.ids), cut.images) == (second.start, whole.images[:1])
    with pytest.raises(MacftError, match=r"A smaller data.image_size"):
        read(rows, data__max_length=first.start + 6)


def test_every_task_that_reads_a_chat_has_the_rows_images(read):
    (expected,) = sequences_of(read([PAIR | {"images": NAMES}]).train)
    pair = {"prompt": QUESTION, "chosen": ANSWER, "rejected": "Neither.", "images": NAMES}
    whole_chats = {
        side: [user([IMAGE, IMAGE, text(QUESTION)]), assistant(pair[side])] for side in ("chosen", "rejected")
    }
    for row in (pair, whole_chats | {"images": NAMES}):
        chosen, rejected = sequences_of(read([row]).train)
        assert chosen == expected
        assert rejected.images == expected.images

    kto_rows = [PAIR | {"images": NAMES, "label": True}, PAIR | {"images": NAMES[::-1], "label": False}]
    assert sequences_of(read(kto_rows, task="kto").train)[0] == expected
    asked = {"messages": [user([IMAGE, IMAGE, text(QUESTION)])], "images": NAMES}
    for row in (PAIR | {"images": NAMES}, asked | {"answer": ANSWER}):
        assert sequences_of(read([row], task="grpo", reward="exact").train) == [expected]
    Path("rewards.py").write_text("def one(answer, row):\n    return 1\n")
    (unanswered,) = sequences_of(read([asked], task="grpo", reward="rewards.py:one").train)
    assert unanswered.prefix_keys[:-1] == expected.prefix_keys[: expected.loss_mask.find(1)]


def test_orpo_learns_the_prompts_text_and_not_its_placeholders(read):
    dataset = read([{"prompt": QUESTION, "chosen": ANSWER, "rejected": "Neither.", "images": NAMES}], task="orpo")
    chosen, _ = sequences_of(dataset.train)
    assert list(chosen.loss_mask) == [0] + [int(key >= 0) for key in chosen.prefix_keys[1:]]
    positions = int(dataset.train.loss_mask.sum())
    assert dataset.task.objective(dataset.train, [0], [0], positions).nll_weights.sum() == pytest.approx(1)


def test_a_classifier_reads_images_with_a_text_or_alone(read):
    rows = [{"image": name, "label": label} for name, label in zip(NAMES, ("wide", "tall"))]
    alone = read(rows)
    assert (alone.task.name, alone.labels) == ("classify", ["tall", "wide"])
    with_text = [
        row | {"text": "An <image> of noise, " * (1 if number else 0) or "Noise " * 40}
        for number, row in enumerate(rows)
    ]
    cut, placed = sequences_of(read(with_text, data__max_length=60).train)
    assert [cut.images, placed.images] == [sequence.images for sequence in sequences_of(alone.train)]
    assert len(cut.ids) == 60 and cut.loss_mask[-1] == 1
    assert placed.image_spans()[0].start > cut.image_spans()[0].start
    with pytest.raises(MacftError, match=r"images.*data.max_length"):
        read(rows, data__max_length=10)


def test_validation_has_images_that_training_has_not(read):
    rows = [{"image": f"pictures/{n % 12}.png", "question": f"Is it {n // 12}?", "answer": "No."} for n in range(48)]
    dataset = read(rows, data__valid=0.25)
    assert len(dataset.valid) == 12
    assert not set(dataset.valid.used_images()) & set(dataset.train.used_images())
    assert not len(dataset.duplicates())


def test_the_fingerprint_is_of_the_images_and_not_of_their_names(read, folder):
    rows = [PAIR | {"image": NAMES[0]}]
    examples = read(rows).train
    (folder / "copy.png").write_bytes((folder / NAMES[0]).read_bytes())
    assert read([PAIR | {"image": "copy.png"}]).train.fingerprint() == examples.fingerprint()

    picture(99).save(folder / NAMES[0])
    assert read(rows).train.fingerprint() != examples.fingerprint()
    with pytest.raises(MacftError, match=r"0.png has changed since it was first read"):
        examples.used_images()[0].pixel_inputs()
    (folder / NAMES[0]).unlink()
    with pytest.raises(MacftError, match=r"is gone: there is no image file"):
        examples.used_images()[0].pixel_inputs()


def test_saved_examples_hold_their_images_up_to_a_limit(read, folder, tmp_path, monkeypatch):
    examples = read([PAIR | {"image": image} for image in (*NAMES, data_url(picture(50)))]).train
    pixels = [pixels_of(image) for image in examples.used_images()]
    examples.save(tmp_path / "all")
    monkeypatch.setattr(stored, "MAX_STORED_BYTES", (folder / NAMES[0]).stat().st_size)
    examples.save(tmp_path / "some")
    (folder / NAMES[0]).unlink()

    loaded = Examples.load(tmp_path / "all")
    assert loaded.fingerprint() == examples.fingerprint()
    assert all(map(np.array_equal, map(pixels_of, loaded.used_images()), pixels))
    copied, named, left_out = Examples.load(tmp_path / "some").used_images()
    assert all(map(np.array_equal, map(pixels_of, (copied, named)), pixels))
    with pytest.raises(MacftError, match="--data FILE"):
        left_out.pixel_inputs()
