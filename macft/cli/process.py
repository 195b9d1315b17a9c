"""Shortens the start and the end of a process that exists for one command.

These shortcuts affect the whole process. So they are taken neither from Python, nor where a command runs the user's
own code, which may need what they leave out.
"""

import atexit
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from macft.recipe import Machine

_is_for_one_command = False
_may_skip_teardown = False


@contextmanager
def for_one_command(*, ends_process: bool) -> Iterator[None]:
    """Allows the shortcuts. If the block `ends_process`, no code is waiting to run after it."""
    global _is_for_one_command
    _is_for_one_command = True
    try:
        yield
    except SystemExit as ending:
        if ends_process and _may_skip_teardown and isinstance(ending.code, int):
            _exit_without_teardown(ending.code)
        raise


def take_shortcuts(machine: "Machine | None", scorers: Iterable[object] = ()) -> None:
    """Prepares for a command that loads its model on `machine`, or that loads none. It may run these `scorers`."""
    from macft.backends.choice import may_need_module
    from macft.backends.host_memory import allow_freezing_imports
    from macft.tasks.scoring.scorers import names_a_file

    if not _is_for_one_command or any(map(names_a_file, scorers)):
        return
    skip_teardown()
    allow_freezing_imports()
    if machine is None or not may_need_module(machine, "torch"):
        _import_transformers_without_torch()


def skip_teardown() -> None:
    """Has the process end without freeing its objects one by one, which takes a second once torch is loaded."""
    from macft.backends.choice import launcher_backend

    global _may_skip_teardown
    # A rank's last messages may still be queued in its framework.
    _may_skip_teardown = launcher_backend() is None


def _import_transformers_without_torch() -> None:
    """Loads transformers as a Mac has it. Where it finds torch, it imports that to read a config or a tokenizer."""
    if "torch" in sys.modules or "transformers" in sys.modules:
        return
    # None is Python's mark for a module that is not to be found.
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from transformers import is_torch_available

        is_torch_available()  # It keeps its first answer.
    finally:
        del sys.modules["torch"]  # Other libraries would take the mark for the module.


def _exit_without_teardown(status: int) -> None:
    """Does the part of Python's exit that can be seen from outside. It returns if Python has to do the rest."""
    main_thread = threading.main_thread()
    if any(thread is not main_thread and not thread.daemon for thread in threading.enumerate()):
        return
    atexit._run_exitfuncs()
    with suppress(OSError, ValueError):  # Python reports a stream that cannot be flushed, and fails.
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(status)
