"""Forwards to the new place of these names, until their importers have moved."""

from macft.tasks.common.labelled_texts import encode_for_classifier as pooled_texts

__all__ = ["pooled_texts"]
