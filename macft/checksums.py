"""Checksums that tell whether a file has changed. They catch damage and mistakes, not forgery."""

from pathlib import Path

import xxhash

_CHUNK_BYTES = 1 << 22


def checksum(*parts: bytes | memoryview) -> str:
    """Returns the XXH3 hash of the parts, joined, in hexadecimal."""
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def file_checksum(path: Path, start: int = 0, size: int | None = None) -> str:
    """Returns the checksum of a whole file, or of `size` bytes from `start`."""
    digest = xxhash.xxh3_128()
    remaining = path.stat().st_size if size is None else size
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while chunk := file.read(min(remaining, _CHUNK_BYTES)):
            digest.update(chunk)
            remaining -= len(chunk)
    return digest.hexdigest()
