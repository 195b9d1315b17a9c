"""Stand-ins for the models and the data that the shipped recipes name."""

from macft.recipe_files import shipped_recipes
from tests.support import samples, tiny, tiny_vision

_SENTIMENTS = ("negative", "neutral", "positive")


def write_csvs(folder):
    """Writes a folder with a training and a validation split of labelled texts."""
    folder.mkdir()
    rows = samples.labelled(names=_SENTIMENTS)
    for name, split in (("train", rows[:36]), ("validation", rows[36:])):
        lines = [f"{row['text']},{row['label']}\n" for row in split]
        (folder / f"{name}.csv").write_text("text,label\n" + "".join(lines))
    return folder


def shipped_job(recipe, tmp_path):
    """Returns the paths of a tiny model of the recipe's family, and of data of its kind."""
    folder = tmp_path / "model"
    if recipe == "xlmr-sentiment":
        return tiny.make_model(folder, "xlm-roberta", list(_SENTIMENTS)), write_csvs(tmp_path / "csvs")
    if recipe == "smolvlm-tags":
        return _with_tiles_of_512(folder), shipped_recipes()[recipe].parent / "data" / "tags.csv"
    if recipe == "phi2-quotes":
        quotes = tmp_path / "quotes.txt"
        quotes.write_text("\n\n".join(row["messages"][1]["content"] for row in tiny.corpus()))
        return tiny.make_model(folder, "phi"), quotes
    family = "mistral" if "mistral" in recipe else "llama"
    tokenizer = tiny.sentencepiece_tokenizer()
    model = tiny.make_model(folder, family, tokenizer=tokenizer, pad_token_id=None, max_position_embeddings=160)
    return model, samples.write_rows(tmp_path / "rows.jsonl", _rows_for(recipe))


def _with_tiles_of_512(folder):
    """Makes a tiny Idefics3 whose tiles are as large as SmolVLM's, with four tokens each."""
    sizes = {"size": {"longest_edge": 1024}, "max_image_size": {"longest_edge": 512}, "resample": 0}
    vision = {"image_size": 512, "patch_size": 128, "hidden_size": 16}
    return tiny_vision.make_model(folder, "idefics3", vision=vision, processor=sizes)


def _rows_for(recipe):
    if recipe == "llama2-classify":
        too_long = {"text": "ocean " * 200, "label": 0}
        return [*samples.labelled(names=(0, 1)), too_long]
    if recipe == "llama2-multilabel":
        rows = samples.multilabelled()
        for number, row in enumerate(rows):
            row["labels"] = [int((number + label) % 5 == 0) for label in range(31)]
        return rows
    if recipe == "smollm2-dpo":
        return samples.pairs()
    if recipe == "smollm2-grpo":
        return [{"messages": row["messages"]} for row in tiny.corpus()[:12]]
    return [_as_sharegpt(row["messages"]) for row in samples.chats()]


def _as_sharegpt(messages):
    return {"conversations": [{"from": message["role"], "value": message["content"]} for message in messages]}
