# ruff: noqa
"""Old names, until their users have moved."""

from macft.data.chat.normalization import normalize_messages as spelled
