"""Errors that a user can act on."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from typing import Any


class MacftError(Exception):
    """Something that the user can fix. The command line prints its message and exits with status 2."""


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(wrong.lower(), list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def listing(names: Iterable[object], most: int = 12) -> str:
    shown = [str(name)[:60] for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def first_line(error: BaseException) -> str:
    """Another library's complaint, cut to fit in a message of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def import_extra(module: str, extra: str, purpose: str) -> Any:
    package = module.partition(".")[0]
    if find_spec(package) is None:
        raise MacftError(f"{purpose} needs macft's '{extra}' extra. Run: pip install {package}")
    return import_module(module)
