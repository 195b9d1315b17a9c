"""The old home of `push`, until its callers have moved."""

from macft.convert.hub.push import check_login, push

__all__ = ["check_login", "push"]
