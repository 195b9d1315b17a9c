# ruff: noqa
"""Old names, until their users have moved."""

from macft.data.chat.template import ChatTemplate
from macft.data.chat.template import SHIPPED
