# ruff: noqa
"""Old names, until their users have moved."""

from macft.data.chat.template import with_options
