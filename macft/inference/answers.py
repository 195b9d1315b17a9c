"""TEMPORARY."""

# ruff: noqa
# mypy: ignore-errors

from macft.inference.generation.completions import TextCompletion as Answer
from macft.inference.generation.generator import generate_in_order as in_order, stream_text as streamed
