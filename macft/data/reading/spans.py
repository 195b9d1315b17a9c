"""Reads entities that are given as character offsets, as spaCy, Prodigy, doccano, Label Studio and Rasa write them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from macft.data.reading.labels import as_number
from macft.data.reading.rows import BadRow, SkipRow, as_text, is_filled, parse_cell
from macft.data.reading.span_offsets import WrittenSpan, located
from macft.data.reading.tag_schemes import Span
from macft.json_types import JsonObject

_START_KEYS = ("start", "start_offset", "start_char", "char_start", "start_index", "start_idx", "begin", "offset")
_END_KEYS = ("end", "end_offset", "end_char", "char_end", "end_index", "end_idx", "stop")
_START_AND_END_KEYS = ("span", "offsets", "char_span")
_LABEL_KEYS = ("label", "labels", "entity_group", "entity_type", "entity", "type", "tag", "category", "class")
_TEXT_KEYS = ("text", "surface", "mention")
# These hold a list of spans: spaCy's, and Label Studio's for one annotator.
_WRAPPER_KEYS = ("entities", "spans", "result")
# Label Studio lists the answers to its other controls among the spans.
_OTHER_CONTROLS = ("choices", "textarea", "rating", "number", "datetime")
_FORMS = 'a span should be [start, end, label], or {"start": ..., "end": ..., "label": ...}, counted in characters'


class _Fields(NamedTuple):
    """A span as it is written, with None for whatever it lacks."""

    start: int | None = None
    end: int | None = None
    label: object = None
    quote: object = None


def holds_spans(cell: object) -> bool:
    """Tells whether a cell has at least one span."""
    if isinstance(cell, str) and not cell.lstrip().startswith(("[", "{")):
        return False
    try:
        items = _items(cell)
    except (SkipRow, BadRow):
        return False
    return any(_span_fields(item).start is not None for item in items)


def read_spans(cell: object, text: str) -> list[Span]:
    """Returns a cell's spans in the order of the text, without white space at their ends. They may overlap."""
    spans = []
    for item in _items(cell):
        start, end, label, quote = _span_fields(item)
        if start is None or end is None or not is_filled(label):
            raise BadRow(f"{_FORMS}, not {str(item)[:80]}")
        if not isinstance(quote, str):
            quote = None
        for name in _label_names(label):
            spans.append(WrittenSpan(start, end, name, quote))
    # An annotator may have marked the same span twice.
    distinct_spans = set(located(spans, text))
    return sorted(distinct_spans)


def spacy_example(value: object) -> JsonObject | None:
    """Returns spaCy's pair of a text and `{"entities": [...]}` as a row, and None for anything else."""
    match value:
        case [str(text), dict(annotations)] if "entities" in annotations:
            return {"text": text, **annotations}
    return None


def exported_rows(document: JsonObject) -> list[JsonObject]:
    """Returns the rows in a file of Rasa's or of NER Annotator's, which is one object. Any other object has none."""
    match document:
        case {"rasa_nlu_data": {"common_examples": list(examples)}}:
            return [example for example in examples if isinstance(example, dict)]
        case {"classes": list(), "annotations": list(examples)}:
            return list(filter(None, map(spacy_example, examples)))
    return []


def _label_names(label: object) -> list[str]:
    """Label Studio gives a span a list of labels. Each is a span, so that those which are left out are reported."""
    if not isinstance(label, list):
        label = [label]
    return [as_text(name, "label").strip() for name in label]


# The spans in a cell.


def _items(cell: object) -> Sequence[object]:
    """Returns a cell's spans as they are written, out of whatever wraps them."""
    if not is_filled(cell):
        return []
    cell = parse_cell(cell, "spans")
    match cell:
        # Label Studio has an annotation for each person who saw the text.
        case [{"result": _}, *_]:
            cell = _chosen_annotation(cell)
    if isinstance(cell, dict):
        cell = _items_of_object(cell)
    if not isinstance(cell, list | tuple):
        raise BadRow("the spans should be a list")
    return [item for item in cell if not _is_other_annotation(item)]


def _chosen_annotation(annotations: Sequence[object]) -> JsonObject:
    """Returns Label Studio's ground truth, or else its first annotation that was not cancelled."""
    finished = []
    for annotation in annotations:
        if isinstance(annotation, dict) and not annotation.get("was_cancelled"):
            finished.append(annotation)
    if not finished:
        raise SkipRow("it was skipped in Label Studio")
    for annotation in finished:
        if annotation.get("ground_truth"):
            return annotation
    return finished[0]


def _is_other_annotation(item: object) -> bool:
    """Tells whether an item is one of Label Studio's relations, or the answer to a control that marks no span."""
    if not isinstance(item, dict):
        return False
    if "from_id" in item:
        return True
    return "from_name" in item and item.get("type") in _OTHER_CONTROLS


def _items_of_object(cell: JsonObject) -> object:
    """Returns the spans that an object holds: under one key, as a list for each field, or under their labels."""
    wrapped = _first_value(cell, _WRAPPER_KEYS)
    if wrapped is not None:
        return wrapped
    if not _has_offsets(cell):
        return list(_items_by_label(cell))
    # `datasets` holds a sequence of objects as an object of lists.
    if all(isinstance(column, list) for column in cell.values()):
        return [dict(zip(cell, values)) for values in zip(*cell.values())]
    return cell


def _items_by_label(cell: JsonObject) -> Iterator[object]:
    """Yields the spans of `{label: span}`, `{label: [span, ...]}` or `{label: {text: [span, ...]}}`."""
    for label, value in cell.items():
        if isinstance(value, dict) and not _has_offsets(value):
            for quote, spans in value.items():
                yield from _with_fields(spans, {"label": label, "text": quote})
        else:
            yield from _with_fields(value, {"label": label})


def _with_fields(spans: object, fields: JsonObject) -> Iterator[object]:
    """Yields one span or each of a list, with these fields where it has none of its own."""
    if not isinstance(spans, list):
        spans = [spans]
    for span in spans:
        match span:
            case dict():
                yield fields | span
            case [start, end]:
                yield fields | {"start": start, "end": end}
            case _ if is_filled(span):
                yield span


# The fields of a span.


def _span_fields(item: object) -> _Fields:
    """Reads a span that is a list or an object."""
    if isinstance(item, list | tuple) and len(item) == 3:
        return _fields_of_triple(item)
    if isinstance(item, Mapping):
        return _fields_of_object(item)
    return _Fields()


def _fields_of_triple(item: Sequence[object]) -> _Fields:
    """Reads `[start, end, label]` or `[label, start, end]`. Three numbers may be anything, so they are no span."""
    start, end, label = item
    if _as_offset(start) is None:
        label, start, end = item
    is_name = isinstance(label, str) and as_number(label) is None
    if not is_name or _as_offset(end) is None:
        return _Fields()
    return _Fields(_as_offset(start), _as_offset(end), label)


def _fields_of_object(item: Mapping[str, object]) -> _Fields:
    """Label Studio has the fields in `value`, where Rasa has what the entity means."""
    value = item.get("value")
    if isinstance(value, Mapping) and not _has_offsets(item):
        item = value
    fields = {str(key).lower(): value for key, value in item.items()}
    start, end = _offsets(fields)
    label = _first_value(fields, _LABEL_KEYS)
    quote = _first_value(fields, _TEXT_KEYS)
    return _Fields(start, end, label, quote)


def _offsets(fields: Mapping[str, object]) -> tuple[int | None, int | None]:
    """Returns a span's start and end, which may be given as a pair, or as a start and a length."""
    match _first_value(fields, _START_AND_END_KEYS):
        case [first, second]:
            return _as_offset(first), _as_offset(second)
    start = _as_offset(_first_value(fields, _START_KEYS))
    end = _as_offset(_first_value(fields, _END_KEYS))
    length = _as_offset(fields.get("length"))
    if end is None and start is not None and length is not None:
        end = start + length
    return start, end


def _has_offsets(fields: Mapping[str, object]) -> bool:
    """Tells whether an object says where it starts. An object under such a key is a span, whose label that is."""
    for key, value in fields.items():
        is_offset_key = str(key).lower() in (*_START_KEYS, *_START_AND_END_KEYS)
        if is_offset_key and not isinstance(value, Mapping):
            return True
    return False


def _first_value(fields: Mapping[str, object], keys: Sequence[str]) -> object:
    """Returns the value of the first of these keys that has one."""
    for key in keys:
        if fields.get(key) is not None:
            return fields[key]
    return None


def _as_offset(value: object) -> int | None:
    """Returns a whole number, which a table may hold as text or as a float."""
    number = as_number(value)
    if number is None or not number.is_integer():
        return None
    return int(number)
