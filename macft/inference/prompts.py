"""TEMPORARY."""

# ruff: noqa
# mypy: ignore-errors

from macft.inference.data_files.prompts import read_prompts
