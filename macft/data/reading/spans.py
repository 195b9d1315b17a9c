"""Reads entities that are given as character offsets, as spaCy, Prodigy, doccano, Label Studio and Rasa write them."""

from collections.abc import Mapping, Sequence

from macft.data.reading.labels import as_number
from macft.data.reading.rows import BadRow, SkipRow, as_text, is_filled, parse_cell
from macft.data.reading.tag_schemes import Span

_START_KEYS = ("start", "start_offset", "start_char", "char_start", "start_index", "start_idx", "begin", "offset")
_END_KEYS = ("end", "end_offset", "end_char", "char_end", "end_index", "end_idx", "stop")
_LABEL_KEYS = ("label", "labels", "entity_group", "entity_type", "entity", "type", "tag", "category", "class")
_TEXT_KEYS = ("text", "surface", "mention")
# These hold a list of spans: spaCy's, and Label Studio's for one annotator.
_WRAPPER_KEYS = ("entities", "spans", "result")
_FORMS = 'a span should be [start, end, label], or {"start": ..., "end": ..., "label": ...}, counted in characters'


def holds_spans(cell: object) -> bool:
    """Tells whether a cell has at least one span."""
    if isinstance(cell, str) and not cell.lstrip().startswith(("[", "{")):
        return False
    try:
        items = _items(cell)
    except (SkipRow, BadRow):
        return False
    return any(_span_fields(item)[0] is not None for item in items)


def read_spans(cell: object, text: str) -> list[Span]:
    """Returns a cell's spans in the order of the text, without white space at their ends. They may overlap."""
    spans = set()
    for item in _items(cell):
        start, end, label, quoted = _span_fields(item)
        if start is None or end is None or not is_filled(label):
            raise BadRow(f"{_FORMS}, not {str(item)[:80]}")
        if isinstance(label, list):
            label = label[0]
        spans.add(_located(Span(start, end, as_text(label, "label").strip()), quoted, text))
    return sorted(spans)


def without_overlaps(spans: list[Span]) -> list[Span]:
    """Of sorted spans that overlap, keeps the longer, since a word has only one tag."""
    kept: list[Span] = []
    for span in spans:
        if not kept or span.start >= kept[-1].end:
            kept.append(span)
        elif span.end - span.start > kept[-1].end - kept[-1].start:
            kept[-1] = span
    return kept


def _items(cell: object) -> Sequence[object]:
    """Returns a cell's spans as they are written, out of whatever wraps them."""
    if not is_filled(cell):
        return []
    cell = parse_cell(cell, "spans")
    if isinstance(cell, list) and cell and isinstance(cell[0], dict) and "result" in cell[0]:
        cell = cell[0]
    if isinstance(cell, dict):
        wrapped = _first_value(cell, _WRAPPER_KEYS)
        if wrapped is not None:
            cell = wrapped
        elif all(isinstance(column, list) for column in cell.values()):
            # `datasets` holds a sequence of objects as an object of lists.
            return [dict(zip(cell, values)) for values in zip(*cell.values())]
    if not isinstance(cell, list | tuple):
        raise BadRow("the spans should be a list")
    # Label Studio lists the relations between spans among them.
    return [item for item in cell if not (isinstance(item, dict) and "from_id" in item)]


def _span_fields(item: object) -> tuple[int | None, int | None, object, object]:
    """Returns a span's start, end, label and text, with None for any that it lacks."""
    if isinstance(item, list | tuple) and len(item) == 3:
        start, end, label = item
        if _as_offset(start) is None:
            label, start, end = item
        if isinstance(label, str) and as_number(label) is None and _as_offset(end) is not None:
            return _as_offset(start), _as_offset(end), label, None
    if not isinstance(item, Mapping):
        return None, None, None, None

    fields = item["value"] if isinstance(item.get("value"), Mapping) else item
    fields = {str(key).lower(): value for key, value in fields.items()}
    start = _as_offset(_first_value(fields, _START_KEYS))
    end = _as_offset(_first_value(fields, _END_KEYS))
    length = _as_offset(fields.get("length"))
    if end is None and start is not None and length is not None:
        end = start + length
    return start, end, _first_value(fields, _LABEL_KEYS), _first_value(fields, _TEXT_KEYS)


def _first_value(fields: Mapping[str, object], keys: Sequence[str]) -> object:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _as_offset(value: object) -> int | None:
    number = as_number(value)
    if number is None or not number.is_integer():
        return None
    return int(number)


def _located(span: Span, quoted: object, text: str) -> Span:
    """Checks a span against the text. If it quotes its own text, that shows how its offsets were counted."""
    if isinstance(quoted, str) and not _reads(span, text, quoted):
        with_inclusive_end = span._replace(end=span.end + 1)
        candidates = [each for each in (_from_utf16(span, text), with_inclusive_end) if _reads(each, text, quoted)]
        if not candidates:
            raise SkipRow("a span's own text is not what lies between its start and its end")
        span = candidates[0]
    if not 0 <= span.start < span.end <= len(text):
        raise SkipRow("a span is empty, or lies outside the text")
    covered = text[span.start : span.end]
    start = span.end - len(covered.lstrip())
    return Span(start, start + len(covered.strip()), span.label)


def _reads(span: Span, text: str, quoted: str) -> bool:
    return text[span.start : span.end].split() == quoted.split()


def _from_utf16(span: Span, text: str) -> Span:
    """Converts offsets from JavaScript's, in which an emoji counts twice."""
    code_units = text[: span.end].encode("utf-16-le")
    start, end = (len(code_units[: 2 * offset].decode("utf-16-le", "ignore")) for offset in (span.start, span.end))
    return Span(start, end, span.label)
