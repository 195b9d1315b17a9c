"""A base and the adapter beside it, which is known for macft's own by its checksum in the base's header."""

import re
from pathlib import Path

from macft.checksums import file_checksum

MODEL_NAME, ADAPTER_NAME = "model.gguf", "adapter.gguf"
CHECKSUM_KEY = "macft.adapter_checksum"
# These keys are written first. The gguf library would parse the whole vocabulary, and fail on a damaged file.
_START_BYTES = 1024
_BEFORE_A_STRING = rb"\x08\x00{3}.{8}"


def adapter_beside(base: Path) -> Path:
    return base.with_name(f"{base.stem}-lora{base.suffix}")


def needs_adapter(base: Path) -> bool:
    return _string(base, CHECKSUM_KEY) is not None


def has_own_adapter(base: Path) -> bool:
    """Whether the file beside this base is the one that macft wrote with it, unchanged."""
    recorded, path = _string(base, CHECKSUM_KEY), adapter_beside(base)
    return recorded is not None and path.is_file() and recorded.startswith(file_checksum(path).encode())


def is_adapter(path: Path) -> bool:
    return (_string(path, "general.type") or b"").startswith(b"adapter")


def _string(path: Path, key: str) -> bytes | None:
    """The key's value, and what follows it."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        found = re.search(re.escape(key.encode()) + _BEFORE_A_STRING + b"(.*)", file.read(_START_BYTES), re.DOTALL)
    return found[1] if found else None
