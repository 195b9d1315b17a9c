# ruff: noqa
"""Old names, until their users have moved."""

from macft.data.chat.tools import read_tools
