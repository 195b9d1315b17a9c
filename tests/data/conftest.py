from functools import cache
from itertools import groupby

import pytest

from macft.models.base import open_model
from macft.recipe_files import load_recipe
from macft.report.summaries import data_summary
from macft.training.setup import data_order, open_data
from tests.support import templates


@pytest.fixture
def look(llama, tmp_path):
    """What `macft data` reports of some rows, or of a file written with the given content."""

    def summary(source, content=None, **changes):
        if content is not None:
            source = tmp_path / source
            source.write_bytes(content if isinstance(content, bytes) else content.encode())
        settings = {"model": llama, "data.train": source, "data.valid": "none"}
        recipe = load_recipe(settings | {k.replace("__", "."): v for k, v in changes.items()})
        model, _, dataset = open_data(recipe)
        return data_summary(dataset, data_order(recipe, model, dataset), 100)

    return summary


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A tiny model with one of trl's templates."""
    return cache(lambda name: templates.make_chat_model(name, tmp_path_factory.mktemp("chat")))


@pytest.fixture
def shown(look, llama):
    """Each example as text, with its trained tokens between ⟦ and ⟧."""

    def texts(*arguments, **changes):
        decode = open_model(str(changes.get("model", llama))).tokenizer.decode

        def text(example):
            pieces = groupby(zip(example["tokens"], example["trained"]), key=lambda pair: pair[1])
            return "".join(("⟦{}⟧" if on else "{}").format(decode([t for t, _ in run])) for on, run in pieces)

        return list(map(text, look(*arguments, **changes)["examples"]))

    return texts
