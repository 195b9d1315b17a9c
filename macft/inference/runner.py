"""TEMPORARY."""

# ruff: noqa
# mypy: ignore-errors

from macft.inference.inference_session import InferenceSession as Runner
