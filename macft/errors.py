"""Errors that a user can act on."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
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


def about_file(error: OSError) -> str:
    name = str(error.filename or "")
    shown = f"{name[:60]}…{name[-40:]}" if len(name) > 200 else name
    return f"Cannot use {shown}: {error.strerror}." if name and error.strerror else first_line(error)


@contextmanager
def long_names_refused() -> Iterator[None]:
    """Even asking whether such a file exists raises, so it can happen wherever a path is looked at."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        raise MacftError(about_file(error)) from None


def require_utf8(folder: Path, role: str) -> None:
    """For a folder that the tokenizers and safetensors libraries must open."""
    if any("\ud800" <= letter <= "\udfff" for letter in str(folder.absolute())):
        raise MacftError(f"The path of {role}, {str(folder.absolute())!a}, is not UTF-8. Rename it, or choose another.")


def is_importable(module: str) -> bool:
    """Tell whether a module is installed, without importing it."""
    try:
        spec = find_spec(module)
    except ModuleNotFoundError:  # The package above it is missing.
        return False
    # Python takes any folder in the working directory for a package with no origin: an export named `peft`, say.
    return spec is not None and spec.origin is not None


def import_extra(module: str, extra: str, purpose: str) -> Any:
    package = module.partition(".")[0]
    if not is_importable(package):
        raise MacftError(f"{purpose} needs macft's '{extra}' extra. Run: pip install {package}")
    return import_module(module)
