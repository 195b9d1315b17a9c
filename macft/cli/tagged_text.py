"""Shows a tagger's examples and predictions."""

from collections.abc import Sequence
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
    # A word's tokens reach from its loss position to the next word's.
    starts = [position for position, is_trained in enumerate(example["trained"]) if is_trained]
    ends = [*starts[1:], len(tokens)]

    def text_before(position: int) -> str:
        """Decodes from the example's start, since a token's space depends on what comes before it."""
        return tokenizer.decode(tokens[:position], markers=False)

    shown = text_before(starts[0])
    text = Text(printable(shown))
    for end, tag in zip(ends[:_MAX_WORDS_SHOWN], example["labels"]):
        with_word = text_before(end)
        text.append(printable(with_word[len(shown) :]))
        shown = with_word
        if tag != "O":
            text.append(printable(f"/{tag}"), "green")
    if len(starts) > _MAX_WORDS_SHOWN:
        text.append(" […]")
    return text


def entities_in_brief(entities: Sequence[JsonObject]) -> str:
    """Lists a text's first entities on one line, as in `Mara (PER), Oslo (LOC)`."""
    if not entities:
        return "no entity"
    shown = []
    for entity in entities[:_MAX_ENTITIES_SHOWN]:
        # An entity may have a line break in it.
        words = " ".join(entity["text"].split())
        shown.append(f"{words} ({entity['label']})")
    hidden_count = len(entities) - len(shown)
    if hidden_count:
        shown.append(f"and {hidden_count:,} more")
    return ", ".join(shown)
