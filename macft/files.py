"""Writes files and folders atomically, so that they appear whole or not at all.

Each is first written as a draft, under a hidden name beside its target, and is then flushed and renamed.
"""

import json
import math
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from macft.errors import MacftError, first_line
from macft.json_types import JsonObject

if sys.platform != "win32":
    import fcntl

MIB = 1 << 20
GIB = 1 << 30
_DRAFT = re.compile(r"\.partial-(?P<pid>\d{1,9})-(?:old-)?(?P<target>.+)", re.DOTALL)
_MAX_DRAFT_NAME_LENGTH = 50  # In characters. With its prefix, it stays within any file system's 255 bytes.


@contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """Yields a hidden path beside `target`. Whatever is still there at the end is removed."""
    draft = _draft_path(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        sweep_drafts(target.parent, re.escape(target.name[:_MAX_DRAFT_NAME_LENGTH]))
        try:
            yield draft
        finally:
            remove_tree(draft)
    except OSError as error:
        raise write_error(target, error) from error


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields a draft that replaces `target` unless the block raises. The caller asks `ownership` whether it may."""
    with drafted(target) as draft:
        yield draft
        move_into_place(draft, target)


def move_into_place(draft: Path, target: Path) -> None:
    """Flushes a draft and renames it, so that after a power cut the target is either whole or as it was."""
    flush_all(draft)
    draft.replace(target)
    flush(target.parent)


def replace_folder(draft: Path, target: Path) -> None:
    """Does what `move_into_place` does, where the target is a folder that holds files.

    Flushing a large model and deleting one take seconds. So they come before and after the two renames, not between.
    """
    flush_all(draft)
    hidden = _draft_path(target, "old-")
    try:
        target.rename(hidden)
        draft.rename(target)
        flush(target.parent)
    finally:
        if not target.exists():
            hidden.rename(target)
        remove_tree(hidden)


def flush_all(draft: Path) -> None:
    """Waits until a file, or a folder with all that it holds, is on the disk."""
    for path in [*draft.rglob("*"), draft]:
        flush(path)


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    if path.is_dir():
        with suppress(OSError):  # Windows and some network disks cannot flush a folder.
            _fsync(path, os.O_RDONLY)
    else:
        _fsync(path, os.O_RDWR)


def _fsync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
        # On a Mac, that reaches only the drive's cache. Not every file system there can do more.
        if sys.platform != "win32" and hasattr(fcntl, "F_FULLFSYNC"):
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def bypass_mac_file_cache(descriptor: int) -> None:
    """Keeps what is read or written through this descriptor out of macOS's file cache, where its file system can."""
    if sys.platform == "darwin":
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)


def write_error(target: Path, error: OSError) -> MacftError:
    """Returns the error to show for a write that failed."""
    cause = error.strerror or first_line(error)
    return MacftError(f"Cannot write {target}: {cause}. What was saved before is unharmed.")


def remove_atomically(folder: Path) -> None:
    """Removes a folder in such a way that a kill cannot leave half of it under its name."""
    hidden = _draft_path(folder, "old-")
    folder.rename(hidden)
    try:
        remove_tree(hidden)
    finally:
        remove_tree(hidden)  # Ctrl-C may have cut the first try short.


def sweep_drafts(folder: Path, names: str, *, has_lock: bool = False) -> None:
    """Removes the drafts that killed processes left, of the targets whose names match the pattern `names`.

    `has_lock` says that the caller has locked the folder, so that no draft in it can be a live process's.
    """
    for path in abandoned_drafts(folder, names, has_lock=has_lock):
        remove_tree(path)


def abandoned_drafts(folder: Path, names: str, *, has_lock: bool = False) -> Iterator[Path]:
    """Yields what `sweep_drafts` removes."""
    for path in sorted(folder.glob(".partial-*")):
        draft = _DRAFT.fullmatch(path.name)
        if not draft or not re.fullmatch(names, draft["target"]):
            continue
        pid = int(draft["pid"])
        # In a container, a process often has the same id as the one before it.
        if has_lock or pid == os.getpid() or not psutil.pid_exists(pid):
            yield path


def _draft_path(target: Path, prefix: str = "") -> Path:
    return target.with_name(f".partial-{os.getpid()}-{prefix}{target.name[:_MAX_DRAFT_NAME_LENGTH]}")


def tree_size(path: Path) -> int:
    """Returns the bytes of all the files in a folder. Links are not followed."""
    size = 0
    for parent, _, names in os.walk(path):
        for name in names:
            with suppress(OSError):  # A run that is training removes files meanwhile.
                size += Path(parent, name).lstat().st_size
    return size


def remove_tree(path: Path) -> None:
    """Removes a draft: a file, or a folder with all that it holds."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def link_or_copy(source: Path, target: Path) -> None:
    """Gives a file a second name, which takes no more disk where the file system has hard links."""
    target.parent.mkdir(exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # Some file systems, such as exFAT, have no links.
        shutil.copyfile(source, target)


def write_text(target: Path, text: str) -> None:
    with staged(target) as draft:
        draft.write_bytes(encoded(text))


def write_json(target: Path, value: object) -> None:
    write_text(target, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def encoded(text: str) -> bytes:
    """Encodes text as UTF-8. A file name that is not UTF-8 becomes escapes, which JSON reads back as that name."""
    return text.encode("utf-8", "backslashreplace")


def read_json(path: Path) -> JsonObject:
    """Reads a file that holds one JSON object, or raise `MacftError`."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise MacftError(f"Cannot read {path}: {first_line(error)}") from error
    if not isinstance(value, dict):
        raise MacftError(f"{path} should hold a JSON object.")
    return value


class _SpaceNeed(NamedTuple):
    path: Path
    size: int
    purpose: str


def require_space(needs: list[tuple[Path, int, str]]) -> None:
    """Refuses if the (path, bytes, purpose) entries that share a disk add up to more than its free space."""
    needs_by_disk: dict[int, list[_SpaceNeed]] = {}
    for path, size, purpose in needs:
        existing = _nearest_existing(path)
        if size:
            disk = existing.stat().st_dev
            needs_by_disk.setdefault(disk, []).append(_SpaceNeed(existing, size, purpose))
    for disk_needs in needs_by_disk.values():
        path = disk_needs[0].path
        free = psutil.disk_usage(str(path)).free
        if sum(need.size for need in disk_needs) > free:
            needed = " and ".join(f"{readable(need.size)} for {need.purpose}" for need in disk_needs)
            raise MacftError(f"The disk of {path} has {readable(free)} free, and this needs {needed}.")


def _nearest_existing(path: Path) -> Path:
    path = path.absolute()
    return next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())


def readable(size: float) -> str:
    """Formats a number of bytes in GiB or MiB."""
    if size >= GIB:
        return f"{size / GIB:.2f} GiB"
    return f"{size / MIB:.0f} MiB"


def json_safe(value: Any) -> Any:
    """Returns a JSON value with None in place of each NaN and infinity, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list):
        return [json_safe(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
