"""Keeps small results that are slow to compute. If the cache cannot be written, they are computed again."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from macft.checksums import checksum
from macft.errors import MacftError
from macft.files import read_json, write_json
from macft.json_types import JsonObject

_SECOND_NS = 10**9
# The resolution of a file system's clock. One whose times are whole seconds may be FAT, which counts in twos.
_COARSE_TICK_NS = 2 * _SECOND_NS
_FINE_TICK_NS = _SECOND_NS // 50


def cache_folder() -> Path:
    """Returns $MACFT_CACHE, or else the folder `macft` in the user's cache directory."""
    folder = os.environ.get("MACFT_CACHE")
    if folder:
        return Path(folder).expanduser()
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(user_cache, "macft").expanduser()


def recall(topic: str, key: object) -> JsonObject | None:
    """Returns what `remember` stored under this topic and key, or None. The key is any JSON value."""
    try:
        return read_json(_entry_path(topic, key))
    except MacftError:
        return None


def recall_all(topic: str) -> list[JsonObject]:
    """Returns everything that `remember` stored under this topic."""
    values = []
    for path in sorted((cache_folder() / topic).glob("[!.]*.json")):
        with suppress(MacftError):
            values.append(read_json(path))
    return values


def remember(topic: str, key: object, value: JsonObject) -> None:
    """Stores a value for `recall`, if the cache can be written."""
    with suppress(MacftError):
        write_json(_entry_path(topic, key), value)


def cached_for_file(topic: str, path: Path, compute: Callable[[], dict[str, str]]) -> dict[str, str]:
    """Returns what `compute` reads from a file. It runs again only after the file's size, inode or times change."""
    status = path.stat()
    key = [str(path.resolve()), status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
    cached = recall(topic, key)
    if cached:
        return cached

    # A second change within one tick of the file system's clock would leave the same times.
    tick = _COARSE_TICK_NS if status.st_mtime_ns % _SECOND_NS == 0 else _FINE_TICK_NS
    changed_at = max(status.st_mtime_ns, status.st_ctime_ns)
    is_settled = abs(time.time_ns() - changed_at) > tick
    result = compute()
    if is_settled:
        remember(topic, key, result)
    return result


def _entry_path(topic: str, key: object) -> Path:
    name = checksum(json.dumps(key, sort_keys=True).encode())
    return cache_folder() / topic / f"{name}.json"
