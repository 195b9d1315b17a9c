"""Stand-ins for the models and the data that the shipped recipes name."""

from tests.support import samples, tiny


def write_csvs(folder):
    folder.mkdir()
    rows = samples.labelled(names=("negative", "neutral", "positive"))
    for name, part in (("train", rows[:36]), ("validation", rows[36:])):
        (folder / f"{name}.csv").write_text("text,label\n" + "".join(f"{row['text']},{row['label']}\n" for row in part))
    return folder


def shipped_job(recipe, tmp_path):
    """A tiny model of the recipe's family, and data of its kind."""
    model, path = tmp_path / "model", tmp_path / "rows.jsonl"
    if recipe == "xlmr-sentiment":
        return tiny.make_model(model, "xlm-roberta", ["negative", "neutral", "positive"]), write_csvs(tmp_path / "csvs")
    if recipe == "phi2-quotes":
        (tmp_path / "quotes.txt").write_text("\n\n".join(row["messages"][1]["content"] for row in tiny.corpus()))
        return tiny.make_model(model, "phi"), tmp_path / "quotes.txt"
    sharegpt = [
        {"conversations": [{"from": m["role"], "value": m["content"]} for m in row["messages"]]}
        for row in samples.chats()
    ]
    rows = {
        "llama2-classify": [*samples.labelled(names=(0, 1)), {"text": "ocean " * 200, "label": 0}],
        "llama2-multilabel": [
            row | {"labels": [int((i + j) % 5 == 0) for j in range(31)]}
            for i, row in enumerate(samples.multilabelled())
        ],
        "smollm2-dpo": samples.pairs(),
        "smollm2-grpo": [{"messages": row["messages"]} for row in tiny.corpus()[:12]],
    }.get(recipe, sharegpt)
    family, tokenizer = "mistral" if "mistral" in recipe else "llama", tiny.sentencepiece_tokenizer()
    return tiny.make_model(
        model, family, tokenizer=tokenizer, pad_token_id=None, max_position_embeddings=160
    ), samples.write_rows(path, rows)
