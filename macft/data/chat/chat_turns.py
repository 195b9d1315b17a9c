# ruff: noqa
"""Old names, until their users have moved."""

from macft.data.chat.rendering import render_prompt
from macft.data.chat.rendering import render_turns
