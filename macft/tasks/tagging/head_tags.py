"""`HeadTags`: what each output of a tagger's head means."""

from collections.abc import Iterable

from macft.data.reading.tag_schemes import OUTSIDE, Tag, are_plain, parse_tags

# By whether a piece is its entity's first and its last: the prefixes that can mark it, the most exact first.
_PREFIXES = {(True, True): "SBEI", (True, False): "BISE", (False, False): "IEBS", (False, True): "EIBS"}


class HeadTags:
    """The tags of a head, in any scheme. One that the recipe lists, or that was trained elsewhere, keeps its own."""

    def __init__(self, labels: list[str]) -> None:
        parsed = parse_tags(labels)
        self.labels = labels
        self.are_plain = are_plain(parsed)
        """Whether each word has a tag of its own, as a part of speech, and so there are no entities."""
        self.tags = [parsed[label] or Tag("I", label) for label in labels]
        self.types = list(dict.fromkeys(tag.type for tag in self.tags if tag != OUTSIDE))
        self._output_by_tag = {tag: output for output, tag in reversed(list(enumerate(self.tags)))}
        self.outside = self._output_by_tag.get(OUTSIDE)
        """The output for a word that is in no entity."""

    def outputs(self, entity_type: str, length: int) -> list[int]:
        """Returns the right output for each piece of an entity."""
        if length == 1:
            return [self._output(entity_type, is_first=True, is_last=True)]
        first = self._output(entity_type, is_first=True, is_last=False)
        inner = self._output(entity_type, is_first=False, is_last=False)
        last = self._output(entity_type, is_first=False, is_last=True)
        return [first, *[inner] * (length - 2), last]

    def _output(self, entity_type: str, *, is_first: bool, is_last: bool) -> int:
        candidates = (Tag(prefix, entity_type) for prefix in _PREFIXES[is_first, is_last])
        return next(self._output_by_tag[tag] for tag in candidates if tag in self._output_by_tag)


def bio_labels(entity_types: Iterable[str]) -> list[str]:
    """Returns a new head's labels in IOB2, which is the only scheme that transformers' pipeline groups rightly."""
    return ["O", *(f"{prefix}-{entity_type}" for entity_type in entity_types for prefix in "BI")]
