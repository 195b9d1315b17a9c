"""Reads rows from Parquet, a `datasets.Dataset`, a DataFrame or a list, as the JSON values that they stand for."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from macft.data.images.files import has_image_signature, spooled
from macft.data.reading.rows import (
    MAX_FILE_BYTES,
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    Row,
    check_unpacked_size,
    too_deep_error,
    too_long_error,
)
from macft.data.reading.spans import spacy_example
from macft.errors import MacftError, import_extra
from macft.json_types import JsonObject

if TYPE_CHECKING:
    from datasets import Dataset
    from pyarrow.parquet import ParquetFile

_PARQUET_BATCH_ROWS = 64


def table_rows(table: Any, name: str) -> Iterator[Row]:
    """Reads a list of dicts or texts, a pandas DataFrame or Series, or a `datasets.Dataset`.

    The libraries are optional, so their classes are known by their attributes.
    """
    is_dataset = hasattr(table, "column_names")
    if hasattr(table, "iloc"):
        cells = table.astype(object).where(table.notna(), None)
        # pandas gives Arrow's lists as arrays.
        has_arrays = any(isinstance(cell, np.ndarray) and cell.dtype == object for cell in cells.to_numpy().flat)
        is_from_arrow = has_arrays or "pyarrow" in str(table.dtypes)
        records = cells.to_dict("records") if table.ndim == 2 else list(cells)
        rows = _RecordReader(name, {}, has_schema=is_from_arrow).rows(records)
        if is_from_arrow:
            return _restore_integers(list(rows))
        return rows

    features = {}
    if is_dataset and table.features:
        features = table.features.to_dict()
    if isinstance(table, Mapping) or not isinstance(table, Iterable):
        raise MacftError(f"{name} should be a file, a list of dicts, a DataFrame or a Dataset.")
    if _has_image_feature(features):
        return _undecoded_rows(table, name, features)
    return _RecordReader(name, features, has_schema=is_dataset).rows(table)


def parquet_rows(path: Path) -> Iterator[Row]:
    """Reads a Parquet file, with the names of its class labels if `datasets` wrote it."""
    parquet = import_extra("pyarrow.parquet", "data", "Reading Parquet")
    file = parquet.ParquetFile(path)
    declared_bytes = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
    check_unpacked_size(str(path), path.stat().st_size, max(declared_bytes, file.metadata.num_rows))

    schema_metadata = file.schema_arrow.metadata or {}
    datasets_metadata = json.loads(schema_metadata.get(b"huggingface", b"{}"))
    features = datasets_metadata.get("info", {}).get("features", {})
    reader = _RecordReader(str(path), features, has_schema=True, json_is_text=True)
    return reader.rows(_parquet_records(file, str(path)))


def _has_image_feature(feature: object) -> bool:
    if isinstance(feature, list):
        return any(map(_has_image_feature, feature))
    if not isinstance(feature, dict):
        return False
    return feature.get("_type") == "Image" or any(map(_has_image_feature, feature.values()))


def _undecoded_rows(dataset: "Dataset", name: str, features: JsonObject) -> Iterator[Row]:
    """Reads images as they are stored. `datasets` would decode each at every reading, and fetch any that is a URL."""
    if hasattr(dataset, "decode"):  # It is streamed.
        return _RecordReader(name, features, has_schema=True).rows(dataset.decode(False))
    if dataset.format["type"] == "custom":  # The user's own transform expects them decoded.
        return _RecordReader(name, features, has_schema=True).rows(dataset)
    batches = dataset.with_format("arrow").iter(_PARQUET_BATCH_ROWS)
    records = (record for batch in batches for record in batch.to_pylist())
    return _RecordReader(name, features, has_schema=True, json_is_text=True).rows(records)


def _parquet_records(file: "ParquetFile", name: str) -> Iterator[JsonObject]:
    # A value that is stored once and repeated is declared at its size once, so the real size is counted too.
    unpacked_bytes = 0
    for batch in file.iter_batches(_PARQUET_BATCH_ROWS):
        unpacked_bytes += batch.nbytes
        check_unpacked_size(name, MAX_FILE_BYTES, unpacked_bytes)
        yield from batch.to_pylist(maps_as_pydicts="strict")


@dataclass
class _RecordReader:
    """Turns a table's records into rows of plain JSON values."""

    name: str
    features: JsonObject
    """The columns' types, as `datasets` describes them."""
    has_schema: bool
    """Whether an Arrow schema has given each nested object the keys of all the others, with null where it had none."""
    json_is_text: bool = False
    """Whether the values of a `Json` feature are still to be parsed."""
    _row_number: int = 0

    def rows(self, records: Iterable[object]) -> Iterator[Row]:
        for number, record in enumerate(records, 1):
            self._row_number = number
            record = spacy_example(record) or record
            if not isinstance(record, Mapping | str | None):
                kind = type(record).__name__
                raise MacftError(f"{self.name}, line {number}: a row should be a dict or a text, not a {kind}.")
            if not isinstance(record, Mapping):
                record = {"text": record}
            row = Row(self.name, number, self._to_json(record, self.features, 0, self.has_schema))
            if _count_characters(row.fields) > MAX_ROW_CHARACTERS:
                raise too_long_error(row.place)
            yield row

    def _to_json(self, value: Any, feature: object, depth: int, has_schema: bool) -> Any:
        if depth >= MAX_NESTING:
            raise too_deep_error(f"{self.name}, line {self._row_number}")
        if not isinstance(feature, dict):
            feature = {}
        if feature.get("_type") == "ClassLabel":  # `datasets` stores these as numbers, and their names apart.
            if value is None or not 0 <= value < len(feature["names"]):
                return None
            return feature["names"][value]
        if feature.get("_type") == "Json":
            has_schema = False
            if self.json_is_text and isinstance(value, str):
                value = json.loads(value)

        if hasattr(value, "tolist"):
            value = value.tolist()
        if isinstance(value, list | tuple):
            return [self._to_json(item, feature.get("feature"), depth + 1, has_schema) for item in value]
        if isinstance(value, bytes) and has_image_signature(value):
            return spooled("(embedded)", value)
        if not isinstance(value, Mapping):
            return value
        content = value.get("bytes")
        if isinstance(content, bytes) and has_image_signature(content):
            return spooled(str(value.get("path") or "(embedded)"), content)
        drops_nulls = has_schema and depth > 0
        result = {}
        for key, item in value.items():
            if item is not None or not drops_nulls:
                result[str(key)] = self._to_json(item, feature.get(key), depth + 1, has_schema)
        return result


def _restore_integers(rows: list[Row]) -> Iterator[Row]:
    """Undoes pandas' turning a field of integers into floats, which it does as soon as one object lacks the field."""
    float_fields: list[tuple[JsonObject, str]] = []
    for row in rows:
        float_fields.extend(_float_fields(row.fields))
    fractional_keys = {key for parent, key in float_fields if not parent[key].is_integer()}
    for parent, key in float_fields:
        if key not in fractional_keys:
            parent[key] = int(parent[key])
    return iter(rows)


def _float_fields(value: object) -> Iterator[tuple[JsonObject, str]]:
    """Yields the object and the key of each field, at any depth, that holds a float."""
    if isinstance(value, list):
        for item in value:
            yield from _float_fields(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if isinstance(item, float):
                yield value, key
            else:
                yield from _float_fields(item)


def _count_characters(value: object) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_count_characters, value.values()))
    if isinstance(value, list):
        return sum(map(_count_characters, value))
    return 1
