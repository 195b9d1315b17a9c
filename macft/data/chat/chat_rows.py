# ruff: noqa
"""Old names, until their users have moved."""

from macft.data.chat.from_rows import read_chat as whole_chat
