"""`HeadTags`: what each output of a tagger's head means."""

from collections.abc import Iterable

from macft.data.reading.tag_schemes import OUTSIDE, Tag, are_plain, parse_tags

# For each place in an entity, the prefixes that can mark it, the most exact first.
_ONLY = "SBEI"
_FIRST = "BISE"
_INNER = "IEBS"
_LAST = "EIBS"


class HeadTags:
    """The tags of a head, in any scheme. One that the recipe lists, or that was trained elsewhere, keeps its own."""

    def __init__(self, labels: list[str]) -> None:
        parsed = parse_tags(labels)
        self.labels = labels
        self.are_plain = are_plain(parsed)
        """Whether each word has a tag of its own, as a part of speech, and so there are no entities."""
        self.tags = [parsed[label] or Tag("I", label) for label in labels]
        """What each output means. A label that does not fit the head's scheme is a type of its own."""
        self.types = list(dict.fromkeys(tag.type for tag in self.tags if tag != OUTSIDE))
        """The types of entity, or the plain tags, in the head's order."""

        # Of two labels that mean the same, such as O and 0, the first is trained.
        self._output_by_tag: dict[Tag, int] = {}
        for output, tag in enumerate(self.tags):
            self._output_by_tag.setdefault(tag, output)
        self.outside = self._output_by_tag.get(OUTSIDE)
        """The output for a word that is in no entity."""

    def label_of(self, output: int | None) -> str | None:
        """Returns the name of an output, or None for no output."""
        if output is None:
            return None
        return self.labels[output]

    def outputs(self, entity_type: str, length: int) -> list[int]:
        """Returns the right output for each piece of an entity."""
        if length == 1:
            return [self._output(entity_type, _ONLY)]
        first = self._output(entity_type, _FIRST)
        inner = self._output(entity_type, _INNER)
        last = self._output(entity_type, _LAST)
        return [first, *[inner] * (length - 2), last]

    def _output(self, entity_type: str, prefixes: str) -> int:
        """Returns the output for the first of these prefixes that the head has for the type."""
        candidates = (Tag(prefix, entity_type) for prefix in prefixes)
        return next(self._output_by_tag[tag] for tag in candidates if tag in self._output_by_tag)


def bio_labels(entity_types: Iterable[str]) -> list[str]:
    """Returns a new head's labels in IOB2, which is the only scheme that transformers' pipeline groups rightly."""
    labels = ["O"]
    for entity_type in entity_types:
        labels += [f"B-{entity_type}", f"I-{entity_type}"]
    return labels
