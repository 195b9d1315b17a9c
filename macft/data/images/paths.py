"""Finds the file that a row's path names, whichever system the path was written on."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

from macft.data.images.files import BadImage
from macft.errors import listing, suggestion

_USUAL_SUBFOLDERS = ("images", "image", "img", "imgs", "photos", "pictures")
_MAX_FOLDERS_REMEMBERED = 4096


def find_file(text: str, folder: Path) -> Path:
    """Returns the file at a path that starts in `folder`, or raises with where it seems to be instead."""
    path = _as_path(text)
    file = _existing_file(folder / path) or _existing_file(folder / text)  # A name may really have a backslash.
    if file is None:
        raise BadImage(f"there is no image file {str(folder / path)[:200]}{_hint(path, folder)}")
    return file


def is_file_nearby(text: str, folder: Path) -> bool:
    """Tells whether a path names a file, or would if it started in one of the usual places."""
    path = _as_path(text)
    return bool(_existing_file(folder / path) or _misplaced_file(path, folder))


def _as_path(text: str) -> Path:
    if text[:7].lower() == "file://":
        text = re.sub(r"(?i)^file://(localhost(?=/)|/(?=[a-z]:))?", "", unquote(text))
    return Path(os.path.expanduser(text.replace("\\", "/")))  # noqa: PTH111 (Path's raises for an unknown user)


def _existing_file(path: Path) -> Path | None:
    """A Mac takes a name in any letter case and either of Unicode's forms, so the same data must work elsewhere."""
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a long name)
        return path
    respelled = Path()
    for name in path.parts:
        if not os.path.lexists(respelled / name):
            spellings = _spellings(respelled, name)
            if len(spellings) != 1:
                return None
            (name,) = spellings
        respelled /= name
    return respelled if os.path.isfile(respelled) else None  # noqa: PTH113


def _spellings(folder: Path, name: str) -> list[str]:
    """Returns the folder's names that differ from this only in Unicode's form, or else in letter case too."""
    spellings = _names_in(folder).get(_folded(name), [])
    return [spelling for spelling in spellings if _composed(spelling) == _composed(name)] or spellings


def _names_in(folder: Path) -> dict[str, list[str]]:
    """Returns a folder's names by their folded form. It is listed once, since each of its files may be looked for."""
    try:
        return _listed(folder.absolute(), folder.stat().st_mtime_ns)
    except (OSError, ValueError):
        return {}


@lru_cache(_MAX_FOLDERS_REMEMBERED)
def _listed(folder: Path, modified_at: int) -> dict[str, list[str]]:
    """`modified_at` is only for the cache, which must not answer for a folder that has changed."""
    names = defaultdict(list)
    for name in sorted(entry.name for entry in folder.iterdir()):
        names[_folded(name)].append(name)
    return dict(names)


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _folded(name: str) -> str:
    return _composed(name).lower()


def _misplaced_file(path: Path, folder: Path) -> Path | None:
    starts = (Path(), folder.absolute().parent, *(folder / name for name in _USUAL_SUBFOLDERS))
    return next(filter(None, (_existing_file(start / path) for start in starts)), None)


def _hint(path: Path, folder: Path) -> str:
    """Says where the file seems to be, if anywhere. Taking it from there unasked might take another of its name."""
    misplaced = _misplaced_file(path, folder)
    if misplaced:
        return f". Paths are relative to {folder.absolute()}, so write {os.path.relpath(misplaced, folder)}"
    parent = (folder / path).parent
    spellings = _spellings(parent, path.name)
    if len(spellings) > 1:
        return f". It could be any of {listing(spellings)}"
    # Of numbered files, the nearest name is no help, so only those with another suffix are offered.
    stem = path.stem
    neighbours = (name for names in _names_in(parent).values() for name in names)
    same_stem = [name for name in neighbours if name.rpartition(".")[0] == stem and name != path.name]
    return suggestion(path.name, same_stem).replace(" Did you mean", ". Perhaps it is").rstrip("?")
