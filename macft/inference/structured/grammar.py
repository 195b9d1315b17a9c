"""Writes the grammar of a whole reply, in llguidance's Lark syntax. Its reasoning is free text."""

import json
import re
from collections.abc import Collection

from macft.data.chat.reasoning import ReasoningTags
from macft.data.chat.template import ChatTemplate
from macft.inference.structured.constraint import Vocabulary
from macft.inference.structured.schemas import json_rule
from macft.models.tokenization.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[ \n]{1,4}/?"
"""What may stand between the parts of a reply. It is bounded, as the white space within JSON is."""


class Grammar:
    """Collects rules. Each method returns an expression for use in further rules."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._marker = re.compile(f"({Tokenizer.matcher(vocabulary.markers).pattern})")
        self._lines: list[str] = []

    def text_of(self, start: str) -> str:
        """Returns the grammar whose whole text is `start`."""
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, *, is_lazy: bool = False) -> str:
        name = f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{'[lazy]' if is_lazy else ''}: {body}")
        return name

    def one_of(self, choices: list[str]) -> str:
        return self.rule(" | ".join(choices))

    def literal(self, text: str) -> str:
        """Matches a text, with each marker as its token. A stop token ends the completion, and so the text too."""
        symbols = []
        for piece in self._pieces(text):
            token = self.vocabulary.markers.get(piece)
            if token in self.vocabulary.stop_tokens:
                break
            symbols.append(_quoted(piece) if token is None else f"<[{token}]>")
        return " ".join(symbols) or '""'

    def until(self, ending: str, text: str = ANY_TEXT) -> str:
        """Matches free text and then the first `ending`. `text` is a regular expression that may limit it."""
        first, *rest = self._pieces(ending)
        if first in self.vocabulary.markers:
            return f"{self.text_without(first, text)} {self.literal(ending)}"
        return f"{self.rule(f'{text} {_quoted(first)}', is_lazy=True)} {self.literal(''.join(rest))}"

    def text_without(self, marker: str, text: str = ANY_TEXT) -> str:
        """Matches text that does not spell a marker in ordinary tokens, which a reply's parser would take for it."""
        name = f"TEXT_{len(self._lines)}"
        self._lines.append(f"{name}: {text} & ~({ANY_TEXT} {_quoted(marker)} {ANY_TEXT})")
        return name

    def other_than(self, pattern: str, texts: Collection[str]) -> str:
        """Matches a regular expression, apart from these texts."""
        name = f"TEXT_{len(self._lines)}"
        exceptions = f" & ~({' | '.join(map(_quoted, texts))})" if texts else ""
        self._lines.append(f"{name}: {pattern}{exceptions}")
        return name

    def first_piece(self, text: str) -> str:
        """Returns the marker that a text starts with, or else all that comes before its first marker."""
        return self._pieces(text)[0]

    def _pieces(self, text: str) -> list[str]:
        return [piece for piece in self._marker.split(text) if piece]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_answer(grammar: Grammar, schema: str, template: ChatTemplate | None) -> str:
    """Matches an answer that is JSON of this schema. In a template with channels, it may reason first."""
    value = grammar.rule(json_rule(json.loads(schema)))
    if not template or not template.channels:
        return value
    channels = template.channels
    reasoned = f"{grammar.literal(channels.opening)} {grammar.until(channels.closing)}"
    header = grammar.one_of([reasoned, grammar.literal(template.final_channel_header)])
    return f"{header} {SPACE} {value}"


def reasoning_block(grammar: Grammar, tags: ReasoningTags | None, prompt_end: str) -> str:
    """Matches what comes before an answer: the block of reasoning that the prompt has opened or allows, and space."""
    if not tags or tags.leaves_closed(prompt_end):
        return SPACE
    rest_of_block = f"{grammar.until(tags.closing)} {SPACE}"
    if tags.leaves_open(prompt_end):
        return rest_of_block
    return f"{SPACE} ({grammar.literal(tags.opening)} {rest_of_block})?"
