"""Results that are slow to find and small to keep. Without a cache that can be written, they are found again."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from macft.checksums import checksum
from macft.errors import MacftError
from macft.files import read_json, write_json

_NANOSECONDS = 10**9


def cache_folder() -> Path:
    home = os.environ.get("MACFT_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "macft"
    return Path(home).expanduser()


def recall(topic: str, key: Any) -> dict[str, Any] | None:
    try:
        return read_json(_entry(topic, key))
    except MacftError:
        return None


def remember(topic: str, key: Any, value: dict[str, Any]) -> None:
    with suppress(MacftError):
        write_json(_entry(topic, key), value)


def of_file(topic: str, path: Path, find: Callable[[], dict[str, str]]) -> dict[str, str]:
    """What `find` reads from a file. It is called once, and again only after the system has seen the file change."""
    status = path.stat()
    key = [str(path.resolve()), status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
    if known := recall(topic, key):
        return known
    # A second change within one tick of the file system's clock would leave the same times.
    tick = 2 * _NANOSECONDS if status.st_mtime_ns % _NANOSECONDS == 0 else _NANOSECONDS // 50
    is_settled = abs(time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns)) > tick
    found = find()
    if is_settled:
        remember(topic, key, found)
    return found


def _entry(topic: str, key: Any) -> Path:
    return cache_folder() / topic / f"{checksum(json.dumps(key, sort_keys=True).encode())}.json"
