"""Ending in bounded time when another rank is gone."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from macft.errors import MacftError

RANK_TIMEOUT = timedelta(seconds=float(os.environ.get("MACFT_RANK_TIMEOUT", "1800")))


class LostRank(MacftError):
    pass


def lost_rank() -> LostRank:
    return LostRank("Another rank has stopped or cannot be reached. Run the same command again to resume.")


@contextmanager
def deadline() -> Iterator[None]:
    """Ends the process if the block outlasts the timeout. A blocked collective cannot be interrupted."""

    def give_up() -> None:
        print(f"Error: {lost_rank()}", file=sys.stderr, flush=True)
        os._exit(2)

    timer = threading.Timer(RANK_TIMEOUT.total_seconds(), give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
