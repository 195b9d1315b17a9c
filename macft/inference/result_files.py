"""TEMPORARY."""

# ruff: noqa
# mypy: ignore-errors

from macft.inference.data_files.results import result_file, write_as_they_come, write_predictions
