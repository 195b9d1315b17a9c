# ruff: noqa
"""Old names, until their users have moved."""

from macft.data.chat.tokenization import encode_chats
