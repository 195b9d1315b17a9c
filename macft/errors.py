"""Defines the error that a user can act on, and helps to word its messages."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

# How many characters of another's text a message shows.
_MAX_NAME_LENGTH = 60
_MAX_PATH_LENGTH = 200
_MAX_QUOTE_LENGTH = 300


class MacftError(Exception):
    """Something that the user can fix. The command line prints its message and exits with status 2."""


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """Returns a sentence that names the nearest choice, with a space before it, or nothing if none is near."""
    nearest = difflib.get_close_matches(wrong.lower(), list(choices), n=1)
    if not nearest:
        return ""
    return f" Did you mean {nearest[0]}?"


def listing(names: Iterable[object], most: int = 12) -> str:
    """Joins names with commas for a message. Past the first `most`, they are only counted."""
    texts = [str(name)[:_MAX_NAME_LENGTH] for name in names]
    joined = ", ".join(texts[:most])
    if len(texts) > most:
        return f"{joined} and {len(texts) - most} more"
    return joined


def counted(count: int, noun: str) -> str:
    """Writes a count with its noun, as in "1 row" and "1,200 rows"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def first_line(error: BaseException) -> str:
    """Returns the start of another library's error message, to quote in one of ours."""
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0][:_MAX_QUOTE_LENGTH]


def describe_os_error(error: OSError) -> str:
    """Returns a message that names the file and the cause. A very long name loses its middle."""
    name = str(error.filename or "")
    if not name or not error.strerror:
        return first_line(error)
    if len(name) > _MAX_PATH_LENGTH:
        name = f"{name[:60]}…{name[-40:]}"
    return f"Cannot use {name}: {error.strerror}."


@contextmanager
def long_names_refused() -> Iterator[None]:
    """Turns the error for a file name that is too long into a `MacftError`.

    Even asking whether such a file exists raises, so it can happen wherever a path is looked at.
    """
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        raise MacftError(describe_os_error(error)) from None


def require_utf8(folder: Path, role: str) -> None:
    """Refuses a folder whose path is not UTF-8, which the tokenizers and safetensors libraries cannot open."""
    path = str(folder.absolute())
    # Python holds the bytes that it could not decode as lone surrogates.
    if any("\ud800" <= character <= "\udfff" for character in path):
        raise MacftError(f"The path of {role}, {path!a}, is not UTF-8. Rename it, or choose another.")


def is_importable(module: str) -> bool:
    """Tells whether a module is installed, without importing it."""
    try:
        spec = find_spec(module)
    except ModuleNotFoundError:  # The package above it is missing.
        return False
    # Python takes any folder in the working directory for a package with no origin: an export named `peft`, say.
    return spec is not None and spec.origin is not None


def require_extra(package: str, extra: str, purpose: str) -> None:
    """If a package of an optional extra is missing, says that `purpose` needs it and how to install it."""
    if not is_importable(package):
        raise MacftError(f"{purpose} needs macft's '{extra}' extra. Run: pip install {package}")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports a module of an optional extra, or raises as `require_extra` does."""
    require_extra(module.partition(".")[0], extra, purpose)
    return import_module(module)
