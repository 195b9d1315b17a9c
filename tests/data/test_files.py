"""A file as people really save it gives the examples of a clean one, or a message that names the cause."""

import csv
import gzip
import io
import itertools
import json
import random
import time
import zipfile

import pandas as pd
import pytest

import macft
from macft.data.reading import readers
from macft.data.reading.rows import MAX_ROW_CHARACTERS
from macft.recipe import Data
from macft.recipe_files import load_recipe
from tests.support import runs, samples
from tests.support.runs import essence

LABELLED = [
    ("Café “crème”, très bon", "yes"),
    ("No; never", "no"),
    ('He said "maybe"', "NA"),
    ("Two\nlines", "yes"),
    ("42", "no"),
]
CHATS = samples.chats(4)


def table(header=("text", "label"), rows=LABELLED, **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return file.getvalue()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def binary(write):
    file = io.BytesIO()
    write(pd.DataFrame(LABELLED, columns=["text", "label"]), file)
    return file.getvalue()


RECORDS = [{"text": text, "label": label} for text, label in LABELLED]
SAVED_TABLES = {
    "excel.csv": (table(("Text ", "Label"), delimiter=";", lineterminator="\r\n") + ";\r\n").encode("cp1252"),
    "bom.CSV": table().encode("utf-8-sig"),
    "unicode-text.txt": table(delimiter="\t").encode("utf-16"),
    "tabs.csv": table(delimiter="\t"),
    "pipes.csv": table(delimiter="|"),
    "old-mac.csv": table().replace("\n", "\r"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "sep.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Review,\nExported on,2026-01-05\n,\n" + table(),
    "empty-rows.csv": "\n" + table(lineterminator="\n\n,\n"),
    "index.tsv": table(("", "text", "label"), [(i, *row) for i, row in enumerate(LABELLED)], delimiter="\t"),
    "extra-cells.csv": table(
        ("LABEL", "id", "Sentence", ""), [(f" {b} ", i, a, "") for i, (a, b) in enumerate(LABELLED)]
    ),
    "joined.csv": table(rows=LABELLED[:2]) + table(rows=LABELLED[2:]),
    "packed.csv.gz": gzip.compress(table().encode()),
    "rows.jsonl": lines(RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "by-columns.json": pd.DataFrame(RECORDS).to_json(),
    "table.parquet": binary(pd.DataFrame.to_parquet),
    "sheet.xlsx": binary(lambda frame, file: frame.to_excel(file, startrow=2, startcol=1, engine="openpyxl")),
}


@pytest.mark.parametrize("name", SAVED_TABLES)
def test_tables(name, look):
    expected = essence(look(RECORDS))
    assert expected[:2] == ("classify", ["NA", "no", "yes"])
    assert essence(look(name, SAVED_TABLES[name])) == expected


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "header", [["text"], ["question", "answer"], ["text", "toxic", "rude"], ["id", "Text"]], ids=str
)
def test_punctuation_in_the_texts_is_never_taken_for_the_separator(separator, header, tmp_path):
    texts = ["Well, no, not yet, sir", "for (i; j; k) { a|b; }", "x = 1; y = 2; z = 3", "it's 'a', b | c", 'a "b", c']
    rng = random.Random(0)
    path = tmp_path / "rows.csv"
    for count, title in itertools.product((1, 2, 5, 40), ("", "Export of 3 May, 2026; final\n\n", "Tickets\n")):
        rows = [rng.choices(texts, k=len(header)) for _ in range(count)]
        path.write_text(title + table(header, rows, delimiter=separator))
        fields = [row.fields for row in readers.read_file(path, Data(train=path))]
        assert fields == [dict(zip(header, row)) for row in rows], path.read_text()


def test_quotation_marks_in_an_unquoted_tsv_are_text(look):
    rows = [
        {"text": text, "label": str(i % 2)} for i, text in enumerate(['"Good" he said', 'a 5" nail', '"open', 'shut"'])
    ]
    assert essence(
        look("plain.tsv", "label\ttext\n" + "".join(f"{r['label']}\t{r['text']}\n" for r in rows))
    ) == essence(look(rows))


@pytest.mark.parametrize("text", ["ñ", "😀😀😀", "日本語のテキスト", "Ã© â€™", "Привет, мир", "é" * 9 + "°±§"])
def test_valid_utf_8_is_never_taken_for_another_encoding(text, look):
    rows = [{"text": text, "label": "a"}, {"text": "b", "label": "b"}]
    assert essence(look("rows.csv", f'text,label\n"{text}",a\nb,b\n')) == essence(look(rows))


def test_another_encoding_can_be_named(look):
    rows = [{"text": "Привет"}]
    assert essence(look("rows.jsonl", lines(rows).encode("cp1251"), data__encoding="cp1251")) == essence(look(rows))


SAVED_CHATS = {
    "windows.jsonl": ("\n" + lines(CHATS).replace("\n", "\n \n")).replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16.jsonl": lines(CHATS).encode("utf-16"),
    "array.jsonl": json.dumps(CHATS, indent=2),
    "lines.json": lines(CHATS).rstrip(),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in CHATS),
    "bare-lists.jsonl": lines(row["messages"] for row in CHATS),
    "packed.jsonl.gz": gzip.compress(lines(CHATS).encode()),
    "pandas.csv": pd.DataFrame(CHATS).to_csv(),
    "nested.parquet": pd.DataFrame(CHATS).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED_CHATS)
def test_chats(name, look):
    assert essence(look(name, SAVED_CHATS[name])) == essence(look(CHATS))


def test_plain_text_by_paragraphs_or_lines(look):
    assert essence(look("a.txt", "One\r\ntwo\r\n\r\n\r\nThree\r\n")) == essence(
        look([{"text": "One\ntwo"}, {"text": "Three"}])
    )
    by_line = essence(look([{"text": "One"}, {"text": "two"}]))
    assert (
        essence(look("a.txt", "\nOne\ntwo\n\n"))
        == essence(look("a.txt", "One\n\ntwo", data__text_unit="lines"))
        == by_line
    )


def test_several_files_folders_of_splits_and_tables_in_memory(look, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    expected = essence(look(RECORDS))
    folder = tmp_path / "splits"
    folder.mkdir()
    for name, rows in {
        "Train-1": LABELLED[:3],
        "Train-2": LABELLED[3:],
        "validation": LABELLED[:2],
        "test": LABELLED,
    }.items():
        (folder / f"{name}.csv").write_text(table(rows=rows))
    (folder / "LICENSE.txt").write_text("Free to use")
    encoded = datasets.Dataset.from_list(RECORDS).class_encode_column("label")
    datasets.DatasetDict(train=encoded, validation=encoded.select([0, 1])).save_to_disk(tmp_path / "saved")
    encoded.to_parquet(tmp_path / "encoded.parquet")
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, part: {("owner/set", "en"): {"train": encoded}}[name, part]
    )
    sources = [
        folder,
        [folder / "Train-1.csv", folder / "Train-2.csv"],
        folder / "Train-*.csv",
        tmp_path / "saved",
        "owner/set:en",
    ]
    for source in [*sources, pd.DataFrame(RECORDS), encoded, tmp_path / "encoded.parquet"]:
        assert essence(look(source)) == expected
    for source in (folder, tmp_path / "saved"):
        summary = look(source, data__valid="auto")
        assert summary["rows"] == {"train": 5, "valid": 2}
        assert len(summary["in_train_and_valid"]) == 2


@pytest.mark.parametrize(
    ("name", "content", "phrases"),
    [
        (
            "broken.jsonl",
            lines(CHATS[:2]) + '{"messages": [\n' + lines(CHATS[2:]),
            ["broken.jsonl, line 3", "not valid JSON"],
        ),
        ("cut.json", json.dumps(CHATS, indent=1)[:-1], ["cut short"]),
        ("commas.csv", "text,label\na,x\nb,y\nc,x\nwell, fine,y\n", ["line 5", "quotation marks"]),
        ("quotes.csv", 'text,label\na,x\n"b,y\nc,x\n', ["line 3", "do not pair up"]),
        ("twice.csv", "text,Text,label\na,b,c\n", ["twice"]),
        (
            "unknown.csv",
            "remark,verdict\nfine,a\nbad,b\n",
            ["remark, verdict", "data.text_column", "data.label_column"],
        ),
        ("empty.jsonl", "\n", ["no rows"]),
        ("data.pkl", "x", ["Cannot tell how to read"]),
        ("fake.xlsx", table(), ["damaged"]),
    ],
)
def test_what_cannot_be_read_is_named(name, content, phrases, llama, tmp_path):
    (tmp_path / name).write_text(content)
    assert runs.macft_cli("data", f"model={llama}", f"data.train={name}").refused(*phrases)


@pytest.mark.parametrize("name", ["rows.csv", "rows.xlsx"])
def test_a_file_that_cannot_be_opened_is_not_called_damaged(name, tmp_path):
    (tmp_path / name).mkdir()
    with pytest.raises(macft.MacftError, match=rf"Cannot read \S*{name}: Is a directory"):
        list(readers.read_file(tmp_path / name, Data(train="")))


def test_a_fault_in_a_reader_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    (tmp_path / "rows.csv").write_text(table())
    monkeypatch.setattr(readers, "delimited_rows", lambda *_: [][0])
    with pytest.raises(IndexError):
        list(readers.read_file(tmp_path / "rows.csv", Data(train="")))


def zipped_zeros():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(70 << 20))
    return file.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "make", "phrase"),
    [
        (
            "long.jsonl",
            lambda: '{"text": "' + "a" * 3 * MAX_ROW_CHARACTERS + '"}',
            "line 1: this row is over the limit",
        ),
        (
            "long.csv",
            lambda: 'text\n"' + "ab\n" * (MAX_ROW_CHARACTERS // 2) + '"',
            "line 2: this row is over the limit",
        ),
        ("long.txt", lambda: "a" * (MAX_ROW_CHARACTERS + 1), "line 1: this row is over the limit"),
        ("deep.jsonl", lambda: '{"text": "a", "x": ' + "[" * 70 + "]" * 70 + "}", "nested deeper"),
        ("deeper.json", lambda: "[" * 200_000, "nested deeper"),
        ("turns.jsonl", lambda: lines([{"messages": CHATS[0]["messages"] * 300}]), "limit is 1,000"),
        ("bomb.jsonl.gz", lambda: gzip.compress(b"\n" * (8 << 20)) * 2000, "unpacks to more than"),
        ("bomb.xlsx", zipped_zeros, "unpacks to more than"),
        (
            "bomb.parquet",
            lambda: pd.DataFrame({"text": ["a" * (70 << 20)]}).to_parquet(compression="zstd"),
            "unpacks to more than",
        ),
    ],
)
def test_input_past_a_limit_is_refused_quickly_and_in_little_memory(name, make, phrase, look):
    from macft.backends.host_memory import ResidentPeak, resident

    content = make()
    _ = look(RECORDS)
    peak = ResidentPeak()
    before = resident()
    started = time.process_time()
    with pytest.raises(macft.MacftError, match=phrase):
        look(name, content)
    assert time.process_time() - started < 10
    assert peak.take() - before < 600 << 20


def test_a_file_past_the_size_limit_is_not_opened(look, tmp_path):
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(readers.MAX_FILE_BYTES + 1)
    with pytest.raises(macft.MacftError, match="over the limit of 2"):
        look(tmp_path / "huge.jsonl")


@pytest.mark.parametrize("name", [*SAVED_TABLES, *SAVED_CHATS])
def test_damaged_files_give_rows_or_a_clear_error(name, llama, tmp_path):
    from macft.models.base import open_model
    from macft.tasks.datasets.dataset import prepare_dataset, read_data

    undamaged = (SAVED_TABLES | SAVED_CHATS)[name]
    rng = random.Random(name)
    model = open_model(str(llama))
    for _ in range(25):
        content = bytearray(undamaged if isinstance(undamaged, bytes) else undamaged.encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(content) + 1)
            content[at : at + rng.choice([0, 1, 9, 10**6])] = rng.choice(
                [b"", b'"', b"\0", b"[", b"}", b",", b"\n", b"null", b"\xff", b"\\ud800"]
            )
        (tmp_path / name).write_bytes(content)
        try:
            recipe = load_recipe({"model": llama, "data.train": tmp_path / name})
            assert len(prepare_dataset(recipe, read_data(recipe, model, None, None)).train)
        except macft.MacftError as error:
            assert 10 < len(str(error)) < 1000
