"""Keeps a Mac from going to sleep in the middle of a run."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from macft.notices import notice


@contextmanager
def prevent_sleep() -> Iterator[None]:
    """Keeps a Mac awake within the block, and does nothing on other systems.

    The display may still sleep. Closing the lid still suspends the run, which continues when the lid is opened.
    """
    with ExitStack() as stack:
        if sys.platform == "darwin":
            # With -w, caffeinate ends with this process, even after a kill.
            command = ["caffeinate", "-i", "-w", str(os.getpid())]
            try:
                caffeinate = stack.enter_context(subprocess.Popen(command))
                stack.callback(caffeinate.terminate)
            except OSError as error:
                notice(f"Cannot keep this Mac awake ({error.strerror}: caffeinate). It may sleep during the run.")
        yield
