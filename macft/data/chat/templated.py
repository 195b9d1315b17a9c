# ruff: noqa
"""Old names, until their users have moved."""

from macft.data.chat.turns import preformatted_turn as templated_turn
