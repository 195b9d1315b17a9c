"""Stand-in examples, for planning a model of which only config.json is at hand and so no tokenizer."""

import numpy as np

from macft.data.examples import Examples
from macft.models.base import BaseModel
from macft.notices import notice
from macft.recipe import Recipe
from macft.tasks.common.row_reader import RowReader
from macft.tasks.datasets.mixed_splits import MixedSplits
from macft.tasks.registry import task_for_rows

_BYTES_PER_TOKEN = 3
_TEMPLATE_TOKENS = 16


def estimated_examples(recipe: Recipe, model: BaseModel) -> tuple[Examples, int]:
    """Returns examples of about the data's lengths that share no prefix, and their `Workload.shift`."""
    notice(f"{model.name} has no tokenizer, so lengths are estimated at {_BYTES_PER_TOKEN} bytes a token.")
    reader = RowReader(model, recipe.data)
    sources = MixedSplits(recipe.data.train, "none", recipe.data)
    sample, rows = reader.rows(sources.splits[0])
    output = task_for_rows(recipe.task, sample, recipe.data).output

    text_bytes = np.fromiter((_text_bytes(row.fields) for row in rows), np.int64)
    lengths = np.minimum(text_bytes // _BYTES_PER_TOKEN + _TEMPLATE_TOKENS, reader.max_length)
    offsets = np.cumsum([0, *lengths])
    token_count = offsets[-1]
    if not output.is_pooled:  # Every token but each example's first has a loss.
        loss_mask = np.ones(token_count, bool)
        loss_mask[offsets[:-1]] = False
    else:  # A classifier reads each example's last token.
        loss_mask = np.zeros(token_count, bool)
        loss_mask[offsets[1:] - 1] = True
    examples = Examples(np.arange(token_count, dtype=np.int32), loss_mask, offsets, np.arange(len(lengths)))
    return sources.mix(reader.rows_per_part).with_repeats(examples), int(output.has_lm_head)


def _text_bytes(value: object) -> int:
    """Counts the UTF-8 bytes of all strings in a row, however they are nested."""
    if isinstance(value, str):
        return len(value.encode(errors="replace"))
    if isinstance(value, dict):
        return sum(_text_bytes(item) for item in value.values())
    if isinstance(value, list):
        return sum(_text_bytes(item) for item in value)
    return 0
