"""Random rows give the same tokens as JSON Lines, CSV, Parquet, xlsx and a DataFrame."""

import csv
import json
import random

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import samples
from tests.support.runs import essence
from tests.support.samples import assistant, user

PIECES = ["sea", "NA", "null", "007", "1.50", "é", "海", "a,b", "c;d", '"', "'", "\n", "\t", "    ", "|", "[x]", "{}"]
PIECES += ["<|im_end|>", "text", "\\n", "true"]
ARGUMENTS = {"city": "Oslo", "minutes": 4, "loud": True, "tags": ["a", "b"]}


def text(chance):
    pieces = [*chance.choices(PIECES, k=chance.randint(0, 5)), chance.choice(PIECES[:9])]
    return "".join(chance.sample(pieces, len(pieces)))


def chat(chance):
    messages = [{"role": "system", "content": text(chance)}] * chance.randint(0, 1)
    for _ in range(chance.randint(1, 3)):
        messages.append(user(text(chance)))
        if chance.random() < 0.4:
            key = chance.choice(list(ARGUMENTS))
            call = {"type": "function", "function": {"name": "act", "arguments": {key: ARGUMENTS[key]}}}
            messages += [assistant("", tool_calls=[call]), {"role": "tool", "content": text(chance)}]
        extra = chance.choice([{}, {}, {"weight": 0}, {"reasoning_content": text(chance)}])
        messages.append(assistant(text(chance), **extra))
    return {"messages": messages}


KINDS = {
    "chats": chat,
    "answers": lambda c: {"instruction": text(c), "input": c.choice([None, text(c)]), "output": text(c)},
    "pairs": lambda c: {"prompt": text(c), "chosen": text(c), "rejected": text(c)},
    "labels": lambda c: {"text": text(c), "label": c.choice(["NA", "[Bug]", "None", "01", "é", None])},
    "numbered labels": lambda c: {"text": text(c), "label": c.choice([0, 1, 2, 10, None])},
    "several labels": lambda c: {"text": text(c), "labels": c.sample(["a b", "NA", "it's", "é"], c.randint(0, 3))},
}


def in_each_format(rows, folder):
    cells = [[json.dumps(v) if isinstance(v, list) else v for v in row.values()] for row in rows]
    yield samples.write_rows(folder / "rows.jsonl", rows)
    with (folder / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows([list(rows[0]), *cells])
    yield folder / "rows.csv"
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    yield folder / "rows.parquet"
    book = openpyxl.Workbook()
    for row in (list(rows[0]), *cells):
        book.active.append(row)
    book.save(folder / "rows.xlsx")
    yield folder / "rows.xlsx"
    yield pd.DataFrame(rows)
    yield pd.read_parquet(folder / "rows.parquet")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_each_format_gives_the_same_examples(kind, seed, look, chat_model, tmp_path):
    chance = random.Random(seed)
    model = chat_model("qwen3")
    rows = [KINDS[kind](chance) for _ in range(25)]
    expected = look(rows, model=model)
    assert expected["rows"]["train"] > 12
    for source in in_each_format(rows, tmp_path):
        summary = look(source, model=model)
        assert essence(summary) == essence(expected), source
        assert [e.get("rejected") for e in summary["examples"]] == [e.get("rejected") for e in expected["examples"]]
