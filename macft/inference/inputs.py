"""TEMPORARY."""

# ruff: noqa
# mypy: ignore-errors

from macft.inference.data_files.texts import read_texts
