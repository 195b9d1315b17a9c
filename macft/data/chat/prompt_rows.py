# ruff: noqa
"""Old names, until their users have moved."""

from macft.data.chat.from_rows import PromptColumns
from macft.data.chat.from_rows import prompt_columns
