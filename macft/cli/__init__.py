"""The command line: it parses arguments, calls the API, and prints. `app.py` lists the commands.

Each command imports what it needs inside its function, so that `macft --help` starts at once.
"""

import io
import os
import sys

from macft.cli.process import for_one_command
from macft.cli.signals import exit_on_signals


def program() -> None:
    """The `macft` program, whose process ends with its command."""
    # A profiler, say, runs this under a main module of its own, and has work to do afterwards.
    is_main_program = getattr(sys.modules["__main__"], "program", None) is program
    with for_one_command(ends_process=is_main_program):
        main()


def main() -> None:
    """Runs the command in `sys.argv`."""
    # Other libraries' logging is kept out of the output, unless the user has asked for it.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if sys.platform == "linux" and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        # Micro-batches of many sizes would otherwise fragment CUDA's memory.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")

    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file's name need not be UTF-8.
        sys.stdout.reconfigure(errors="backslashreplace")

    with exit_on_signals():
        from macft.cli.app import app

        app(prog_name="macft")
