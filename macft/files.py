"""Writing files and folders so that they appear whole or not at all."""

import json
import math
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from macft.errors import MacftError, first_line

if sys.platform != "win32":
    import fcntl

GIB = 1 << 30
_DRAFT = re.compile(r"\.partial-(\d{1,9})-(?:old-)?(.+)", re.DOTALL)
_LONGEST_DRAFT_NAME = 50  # In characters. With its prefix, it stays within any file system's 255 bytes.


@contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """Yields a hidden path beside `target`. Whatever is still there at the end is removed."""
    draft = _draft_path(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        sweep_drafts(target.parent, re.escape(target.name[:_LONGEST_DRAFT_NAME]))
        try:
            yield draft
        finally:
            _remove(draft)
    except OSError as error:
        raise write_error(target, error) from error


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields a draft of a file, which takes its place if the block ends well. `ownership` says whether it may."""
    with drafted(target) as draft:
        yield draft
        move_into_place(draft, target)


def move_into_place(draft: Path, target: Path) -> None:
    """After a power cut, the target is whole or is as it was."""
    for path in [*draft.rglob("*"), draft]:
        flush(path)
    draft.replace(target)
    flush(target.parent)


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the medium."""
    if path.is_dir():
        with suppress(OSError):  # Windows and some network disks cannot flush a folder.
            _flush_with(path, os.O_RDONLY)
    else:
        _flush_with(path, os.O_RDWR)


def _flush_with(path: Path, mode: int) -> None:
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
    return MacftError(
        f"Cannot write {target}: {error.strerror or first_line(error)}. What was saved before is unharmed."
    )


def remove_at_once(folder: Path) -> None:
    """Removes a folder in such a way that a kill cannot leave half of it under its name."""
    hidden = _draft_path(folder, "old-")
    folder.rename(hidden)
    try:
        _remove(hidden)
    finally:
        _remove(hidden)  # Ctrl-C may have cut the first try short.


def sweep_drafts(folder: Path, names: str, *, has_lock: bool = False) -> None:
    """Removes the drafts that killed processes left, of the targets whose names match the pattern."""
    for path in folder.glob(".partial-*"):
        draft = _DRAFT.fullmatch(path.name)
        if not draft or not re.fullmatch(names, draft[2]):
            continue
        # In a container, a process often has the same id as the one before it.
        if has_lock or int(draft[1]) == os.getpid() or not psutil.pid_exists(int(draft[1])):
            _remove(path)


def _draft_path(target: Path, mark: str = "") -> Path:
    return target.with_name(f".partial-{os.getpid()}-{mark}{target.name[:_LONGEST_DRAFT_NAME]}")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def write_text(target: Path, text: str) -> None:
    with staged(target) as draft:
        draft.write_bytes(encoded(text))


def write_json(target: Path, value: Any) -> None:
    write_text(target, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def encoded(text: str) -> bytes:
    """A file name that is not UTF-8 comes out as escapes, which JSON reads back as the same name."""
    return text.encode("utf-8", "backslashreplace")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise MacftError(f"Cannot read {path}: {first_line(error)}") from error
    if not isinstance(value, dict):
        raise MacftError(f"{path} should hold a JSON object.")
    return value


def require_space(needs: list[tuple[Path, int, str]]) -> None:
    """Refuses if the (place, bytes, purpose) entries that share a disk exceed its free space."""
    disks: dict[int, list[tuple[Path, int, str]]] = {}
    for path, size, purpose in needs:
        existing = next(place for place in (path.absolute(), *path.absolute().parents) if place.exists())
        if size:
            disks.setdefault(existing.stat().st_dev, []).append((existing, size, purpose))
    for entries in disks.values():
        free = psutil.disk_usage(str(entries[0][0])).free
        if sum(size for _, size, _ in entries) > free:
            wanted = " and ".join(f"{readable(size)} for {purpose}" for _, size, purpose in entries)
            raise MacftError(f"The disk of {entries[0][0]} has {readable(free)} free, and this needs {wanted}.")


def readable(size: float) -> str:
    return f"{size / GIB:.2f} GiB" if size >= GIB else f"{size / (1 << 20):.0f} MiB"


def json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
