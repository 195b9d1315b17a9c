"""The names of GGUF files, and how a model is paired with the adapter or the projector beside it.

The model's header holds such a file's checksum, so macft can tell its own from any other file of that name.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from macft.checksums import file_checksum

MODEL_NAME = "model.gguf"
ADAPTER_NAME = "adapter.gguf"

# The keys that are looked up here are written first. The gguf library would parse the whole vocabulary to reach
# them, and fail on a damaged file.
_HEADER_START_BYTES = 1024
# Between a key and its string come the value's type, which is 8 as a uint32, and the string's length as a uint64.
_STRING_TYPE_AND_LENGTH = rb"\x08\x00{3}.{8}"


@dataclass(frozen=True)
class Companion:
    """A kind of file that lies beside a model, and that llama.cpp is given together with it."""

    kind: str
    name_pattern: str
    """The file's name, made from the `stem` and the `suffix` of the model's."""
    model_alone: str
    """What the model is without it."""

    @property
    def checksum_key(self) -> str:
        return f"macft.{self.kind}_checksum"

    def beside(self, model: Path) -> Path:
        """Returns the path that this file has for a model."""
        return model.with_name(self.name_pattern.format(stem=model.stem, suffix=model.suffix))

    def is_needed_by(self, model: Path) -> bool:
        """Tells whether macft wrote the model together with such a file."""
        return _bytes_from_value(model, self.checksum_key) is not None

    def matches(self, model: Path) -> bool:
        """Tells whether the file beside the model is the one that macft wrote with it, unchanged."""
        recorded = _bytes_from_value(model, self.checksum_key)
        path = self.beside(model)
        if recorded is None or not path.is_file():
            return False
        return recorded.startswith(file_checksum(path).encode())


ADAPTER = Companion("adapter", "{stem}-lora{suffix}", model_alone="the base")
# llama.cpp and LM Studio find a projector by this start of its name.
PROJECTOR = Companion("projector", "mmproj-{stem}{suffix}", model_alone="the text model")
COMPANIONS = (ADAPTER, PROJECTOR)


def is_gguf(path: Path) -> bool:
    """Tells by its suffix whether a path names a GGUF file."""
    return path.suffix.lower() == ".gguf"


def single_file_name(out: Path) -> str | None:
    """Returns the file's name if `--out` names a GGUF file, and None if it names a folder."""
    return out.name if is_gguf(out) else None


def is_adapter(path: Path) -> bool:
    """Tells whether a GGUF file holds an adapter, and not a model."""
    return _has_type(path, b"adapter")


def is_projector(path: Path) -> bool:
    """Tells whether a GGUF file holds a vision tower, and not a text model."""
    return _has_type(path, b"mmproj")


def _has_type(path: Path, name: bytes) -> bool:
    file_type = _bytes_from_value(path, "general.type")
    return file_type is not None and file_type.startswith(name)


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
