"""Writing files and folders so that they appear whole or not at all."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from macft.errors import MacftError, first_line

PARTIAL = ".partial-"
GIB = 1 << 30


@contextmanager
def staged(target: Path, *, folder: bool = False) -> Iterator[Path]:
    """Yields a hidden path beside `target`, which takes its place if the block ends well."""
    draft = target.with_name(f"{PARTIAL}{os.getpid()}-{target.name}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove(draft)
        if folder:
            draft.mkdir()
        yield draft
        for path in draft.rglob("*") if folder else [draft]:
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        if target.is_dir() or (folder and target.exists()):
            discard(target)
        draft.replace(target)
    except OSError as error:
        raise write_error(target, error) from error
    finally:
        remove(draft)


def write_error(target: Path, error: OSError) -> MacftError:
    return MacftError(
        f"Cannot write {target}: {error.strerror or first_line(error)}. What was saved before is unharmed."
    )


def discard(path: Path) -> None:
    """Removes a folder in such a way that a kill cannot leave half of it under its name."""
    hidden = path.with_name(f"{PARTIAL}{os.getpid()}-old-{path.name}")
    path.rename(hidden)
    remove(hidden)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def sweep_partial(folder: Path) -> None:
    """Removes the drafts of killed processes. Call it only while holding the folder's lock."""
    for path in folder.glob(f"{PARTIAL}*"):
        remove(path)


def write_text(target: Path, text: str) -> None:
    with staged(target) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(target: Path, value: Any) -> None:
    write_text(target, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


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
