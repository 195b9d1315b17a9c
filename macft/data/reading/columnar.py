"""Rows from Parquet, a `datasets.Dataset`, a DataFrame or a list, as the JSON values that they stand for."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from macft.data.reading.rows import (
    MAX_FILE_BYTES,
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    Row,
    check_unpacked,
    too_deep,
    too_long,
)
from macft.errors import MacftError, import_extra

_PARQUET_ROWS_AT_ONCE = 64


def table_rows(table: Any, name: str) -> Iterator[Row]:
    """From a list of dicts or texts, a pandas DataFrame or a `datasets.Dataset`."""
    if hasattr(table, "iloc"):
        present = table.astype(object).where(table.notna(), None)
        # pandas gives Arrow's lists as arrays.
        from_arrow = any(isinstance(cell, np.ndarray) and cell.dtype == object for cell in present.to_numpy().flat)
        from_arrow |= "pyarrow" in str(table.dtypes)
        records = present.to_dict("records") if table.ndim == 2 else list(present)
        rows = _rows(records, name, {}, from_arrow)
        return _with_integers(list(rows)) if from_arrow else rows
    if isinstance(table, Mapping) or not isinstance(table, Iterable):
        raise MacftError(f"{name} should be a file, a list of dicts, a DataFrame or a Dataset.")
    is_dataset = hasattr(table, "column_names")
    features = table.features.to_dict() if is_dataset and table.features else {}  # type: ignore[attr-defined]
    return _rows(table, name, features, is_dataset)


def parquet_rows(path: Path) -> Iterator[Row]:
    file = import_extra("pyarrow.parquet", "data", "Reading Parquet").ParquetFile(path)
    packed = path.stat().st_size
    declared = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
    check_unpacked(str(path), packed, max(declared, file.metadata.num_rows))

    def records() -> Iterator[dict[str, Any]]:
        unpacked = 0  # A value that is stored once and repeated is declared at its size once.
        for batch in file.iter_batches(_PARQUET_ROWS_AT_ONCE):
            unpacked += batch.nbytes
            check_unpacked(str(path), MAX_FILE_BYTES, unpacked)
            yield from batch.to_pylist(maps_as_pydicts="strict")

    metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
    return _rows(records(), str(path), metadata.get("info", {}).get("features", {}), has_schema=True, is_encoded=True)


def _rows(
    records: Iterable[Any], name: str, features: dict[str, Any], has_schema: bool, is_encoded: bool = False
) -> Iterator[Row]:
    def plain(value: Any, feature: Any, depth: int, has_schema: bool) -> Any:
        feature = feature if isinstance(feature, dict) else {}
        if depth >= MAX_NESTING:
            raise too_deep(f"{name}, line {number}")
        if feature.get("_type") == "ClassLabel":  # `datasets` stores these as numbers, and their names apart.
            return feature["names"][value] if value is not None and 0 <= value < len(feature["names"]) else None
        if feature.get("_type") == "Json":
            value, has_schema = json.loads(value) if is_encoded and isinstance(value, str) else value, False
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, list | tuple):
            return [plain(item, feature.get("feature"), depth + 1, has_schema) for item in value]
        if not isinstance(value, Mapping):
            return value
        # A schema gives each object the keys of all the others, with null where it had none.
        kept = {key: item for key, item in value.items() if item is not None or not (has_schema and depth)}
        return {str(key): plain(item, feature.get(key), depth + 1, has_schema) for key, item in kept.items()}

    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping | str | None):
            raise MacftError(f"{name}, line {number}: a row should be a dict or a text, not a {type(record).__name__}.")
        row = Row(
            name, number, plain(record if isinstance(record, Mapping) else {"text": record}, features, 0, has_schema)
        )
        if _characters(row.fields) > MAX_ROW_CHARACTERS:
            raise too_long(row.place)
        yield row


def _with_integers(rows: list[Row]) -> Iterator[Row]:
    """pandas turns a field of integers into floats as soon as one object lacks it."""

    def floats(value: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, dict | list):
                yield from floats(item)
            elif isinstance(item, float) and isinstance(value, dict):
                yield value, key

    found = [place for row in rows for place in floats(row.fields)]
    fractional = {key for owner, key in found if not owner[key].is_integer()}
    for owner, key in found:
        owner[key] = owner[key] if key in fractional else int(owner[key])
    return iter(rows)


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
