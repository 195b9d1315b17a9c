"""Shows a tagger's examples and predictions."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from rich.text import Text

from macft.json_types import JsonObject
from macft.models.tokenization.tokenizer import Tokenizer
from macft.notices import printable

if TYPE_CHECKING:
    from macft.report.summaries import ShownExample

_MAX_WORDS_SHOWN = 200
_MAX_ENTITIES_SHOWN = 20


def with_tags_marked(example: "ShownExample", tokenizer: Tokenizer) -> Text:
    """Decodes an example, with each tag but O after its word, as in `Oslo/B-LOC`."""
    tokens = example["tokens"]
    positions = [position for position, is_trained in enumerate(example["trained"]) if is_trained]
    text = Text(printable(tokenizer.decode(tokens[: positions[0]], markers=False)))
    for (start, end), tag in zip(pairwise([*positions, len(tokens)]), example["labels"][:_MAX_WORDS_SHOWN]):
        before = tokenizer.decode(tokens[:start], markers=False)
        word = tokenizer.decode(tokens[:end], markers=False)[len(before) :]
        text.append(printable(word))
        if tag != "O":
            text.append(printable(f"/{tag}"), "green")
    if len(positions) > _MAX_WORDS_SHOWN:
        text.append(" […]")
    return text


def entities_in_brief(entities: Sequence[JsonObject]) -> str:
    shown = [f"{' '.join(entity['text'].split())} ({entity['label']})" for entity in entities[:_MAX_ENTITIES_SHOWN]]
    if len(entities) > len(shown):
        shown.append(f"and {len(entities) - len(shown):,} more")
    return ", ".join(shown) or "no entity"
