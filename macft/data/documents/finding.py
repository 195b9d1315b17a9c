"""Lists the files of a folder or a pattern, without what tools leave there, in the same order on every system."""

import fnmatch
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from macft.errors import MacftError
from macft.notices import notice
from macft.ownership.records import REPLACEMENT, metadata_record, run_record

MAX_FILES = 1_000_000

# Hidden files, and the lock files of Word and LibreOffice. A file that iCloud has evicted is kept, to be named.
_IGNORED_FILE = re.compile(r"\.(?!.*\.icloud$)|~\$|(thumbs\.db|desktop\.ini)$", re.IGNORECASE)
_IGNORED_FOLDER = re.compile(r"\.|(node_modules|site-packages|__pycache__|__MACOSX)$|.*\.(egg|dist)-info$")
_VIRTUAL_ENVIRONMENT = "pyvenv.cfg"
# A browser saves a page's pictures and frames in a folder with this after the page's name.
_SAVED_PAGE_SUFFIX = "_files"
_WILDCARD = re.compile(r"[*?[]")


def files_in_folder(folder: Path, max_depth: int | None = None) -> list[Path]:
    """Returns a folder's files, at any depth or down to `max_depth`, at which 1 means its own."""
    root = folder.resolve()
    visited = {root}
    files: list[Path] = []
    waiting = [(folder, 1)]
    while waiting:
        current, depth = waiting.pop()
        entries = _entries(current)
        names = {entry.name for entry in entries}
        if current != folder and entries and (_VIRTUAL_ENVIRONMENT in names or is_macft_output(current)):
            continue
        for entry in entries:
            path = current / entry.name
            if not os.path.isdir(entry):  # noqa: PTH112 (it raises nothing, even for a loop of links)
                if not _IGNORED_FILE.match(entry.name):
                    files.append(path)
            elif depth != max_depth and not _is_ignored_folder(entry.name, names):
                target = path.resolve()
                # What a link into the folder leads to is read under its own name. A link upward leads out and back.
                is_loop = entry.is_symlink() and (target.is_relative_to(root) or root.is_relative_to(target))
                if not is_loop and target not in visited:
                    visited.add(target)
                    waiting.append((path, depth + 1))
        if len(files) > MAX_FILES:
            raise MacftError(f"{folder} has over {MAX_FILES:,} files, which is the limit. Name a folder within it.")
    return sorted(files, key=lambda path: [_sort_key(part) for part in path.parts])


def files_matching(pattern: Path) -> tuple[Path, list[Path]]:
    """Returns the folder in which a pattern starts, and the files that it matches. `**` stands for any folders.

    A folder that exists is taken by its name, even if that has brackets. A folder that matches gives all its files.
    """
    folder = next((parent for parent in pattern.parents if os.path.isdir(parent)), None)  # noqa: PTH112
    if folder is None:
        return pattern, []
    parts = pattern.relative_to(folder).parts
    if not _WILDCARD.search(parts[0]):
        return folder, []
    # A pattern that ends in a suffix, as *.md does, names no folder, so nothing deeper needs to be listed.
    max_depth = len(parts) if pattern.suffix and "**" not in parts else None
    candidates = files_in_folder(folder, max_depth)
    return folder, [path for path in candidates if _matches(path.relative_to(folder).parts, parts)]


def _matches(names: tuple[str, ...], patterns: tuple[str, ...]) -> bool:
    """Tells whether a path, or a folder above it, matches a pattern. Both are given as their parts."""
    matched_depths = {0}
    for pattern in patterns:
        if not matched_depths:
            return False
        matched_depths = set(_depths_after(pattern, names, matched_depths))
    return bool(matched_depths)


def _depths_after(pattern: str, names: tuple[str, ...], depths: set[int]) -> Iterator[int]:
    if pattern == "**":
        yield from range(min(depths), len(names) + 1)
        return
    for depth in depths:
        if depth < len(names) and fnmatch.fnmatchcase(_folded(names[depth]), _folded(pattern)):
            yield depth + 1


def _folded(name: str) -> str:
    """Composes a name's accents, which a Mac may store apart, and puts its suffix in lower case."""
    stem, dot, suffix = unicodedata.normalize("NFC", name).rpartition(".")
    if not dot:
        return suffix
    return stem + dot + suffix.lower()


def _sort_key(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: _sort_key(entry.name))
    except OSError as error:
        notice(f"Cannot look into {folder}: {error.strerror}.")
        return []


def _is_ignored_folder(name: str, neighbours: set[str]) -> bool:
    page = name.removesuffix(_SAVED_PAGE_SUFFIX)
    is_part_of_a_page = page != name and not neighbours.isdisjoint({f"{page}.html", f"{page}.htm"})
    return is_part_of_a_page or bool(_IGNORED_FOLDER.match(name))


def is_macft_output(folder: Path) -> bool:
    """Tells whether a folder is a run or an export. Its report and its logs are no data."""
    return run_record(folder) is not None or metadata_record(folder) is not None or (folder / REPLACEMENT).is_dir()
