"""Start-time fair queuing: whoever has been served least goes next."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

MAX_OVERTAKING = 256
"""Shorter work goes first, but only until this many times a piece of work's own size has been served before it."""


class FairShare(Generic[Key]):
    """Counts the service, in tokens or in seconds, that each of those who are waiting has had.

    A newcomer starts level with the one who had been served least, so nobody saves up a claim while they are away.
    """

    def __init__(self) -> None:
        self._served: dict[Key, float] = {}
        self._virtual_time = 0.0

    def __getitem__(self, key: Key) -> float:
        return self._served.get(key, self._virtual_time)

    def set_waiting(self, keys: Iterable[Key]) -> None:
        """Says who is waiting. All others are forgotten."""
        waiting = dict.fromkeys(keys, self._virtual_time)
        staying = {key: served for key, served in self._served.items() if key in waiting}
        self._served = staying | {key: served for key, served in waiting.items() if key not in staying}

    def least_served(self) -> Key:
        """Of several who are level, it returns the one who has been waiting longest."""
        return min(self._served, key=self._served.__getitem__)

    def charge(self, key: Key, amount: float) -> None:
        """Counts service. That of someone who is not waiting costs them nothing."""
        if key in self._served:
            self._virtual_time = min(self._served.values())
            self._served[key] += amount
