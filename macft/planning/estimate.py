"""Stand-in examples for planning a model of which only config.json is at hand."""

from typing import Any

import numpy as np

from macft.data.examples import Examples
from macft.data.reading.sources import choose_split, find_splits
from macft.models.base import BaseModel
from macft.notices import notice
from macft.recipe import Recipe
from macft.tasks.reading import Reading
from macft.tasks.registry import task_for_rows

_BYTES_PER_TOKEN = 3
_TEMPLATE_TOKENS = 16


def estimated_examples(recipe: Recipe, model: BaseModel) -> tuple[Examples, int]:
    """Examples of about the data's lengths that share nothing, and their `Batcher.shift`."""
    notice(f"{model.name} has no tokenizer, so lengths are estimated at {_BYTES_PER_TOKEN} bytes a token.")
    reading = Reading(model, recipe.data)
    sample, rows = reading.rows(choose_split(find_splits(recipe.data.train), "train"))
    has_lm_head = task_for_rows(recipe.task, sample, recipe.data).has_lm_head
    lengths = np.fromiter((_text_bytes(row.fields) // _BYTES_PER_TOKEN + _TEMPLATE_TOKENS for row in rows), np.int64)
    offsets = np.cumsum([0, *np.minimum(lengths, reading.max_length)])
    trained = np.full(offsets[-1], has_lm_head)
    trained[offsets[:-1] if has_lm_head else offsets[1:] - 1] = not has_lm_head
    return Examples(np.arange(offsets[-1], dtype=np.int32), trained, offsets, np.arange(len(lengths))), int(has_lm_head)


def _text_bytes(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_text_bytes, value.values() if isinstance(value, dict) else value))
    return len(value.encode(errors="replace")) if isinstance(value, str) else 0
