"""The names of GGUF files, and how a 4-bit base is paired with the adapter beside it.

The base's header holds the adapter's checksum, so macft can tell its own adapter from any other file of that name.
"""

import re
from pathlib import Path

from macft.checksums import file_checksum

MODEL_NAME = "model.gguf"
ADAPTER_NAME = "adapter.gguf"
ADAPTER_CHECKSUM_KEY = "macft.adapter_checksum"

# The keys that are looked up here are written first. The gguf library would parse the whole vocabulary to reach
# them, and fail on a damaged file.
_HEADER_START_BYTES = 1024
# Between a key and its string come the value's type, which is 8 as a uint32, and the string's length as a uint64.
_STRING_TYPE_AND_LENGTH = rb"\x08\x00{3}.{8}"


def is_gguf(path: Path) -> bool:
    """Tells by its suffix whether a path names a GGUF file."""
    return path.suffix.lower() == ".gguf"


def single_file_name(out: Path) -> str | None:
    """Returns the file's name if `--out` names a GGUF file, and None if it names a folder."""
    return out.name if is_gguf(out) else None


def adapter_beside(base: Path) -> Path:
    """Returns the path of the adapter that goes with a base: model-lora.gguf for model.gguf."""
    return base.with_name(f"{base.stem}-lora{base.suffix}")


def needs_adapter(base: Path) -> bool:
    """Tells whether a file is an untuned base that macft wrote together with an adapter."""
    return _bytes_from_value(base, ADAPTER_CHECKSUM_KEY) is not None


def has_matching_adapter(base: Path) -> bool:
    """Tells whether the adapter beside a base is the one that macft wrote with it, unchanged."""
    recorded = _bytes_from_value(base, ADAPTER_CHECKSUM_KEY)
    adapter_path = adapter_beside(base)
    if recorded is None or not adapter_path.is_file():
        return False
    return recorded.startswith(file_checksum(adapter_path).encode())


def is_adapter(path: Path) -> bool:
    """Tells whether a GGUF file holds an adapter, and not a model."""
    file_type = _bytes_from_value(path, "general.type")
    return file_type is not None and file_type.startswith(b"adapter")


def _bytes_from_value(path: Path, key: str) -> bytes | None:
    """Returns bytes that begin with a header key's string value, or None if the file or the key is missing.

    They run on past the value's end, so compare them with `startswith`.
    """
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(_HEADER_START_BYTES)
    pattern = re.escape(key.encode()) + _STRING_TYPE_AND_LENGTH + b"(.*)"
    match = re.search(pattern, start, re.DOTALL)
    return match[1] if match else None
