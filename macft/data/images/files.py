"""An image file's bytes, which are read again whenever they are needed, and are checked against their first reading."""

import hashlib
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO

from macft.cache import cache_folder
from macft.errors import MacftError, first_line
from macft.files import MIB, readable

MAX_IMAGE_BYTES = 64 * MIB

# The first bytes of PNG, JPEG, GIF and TIFF files. WebP, HEIC and AVIF have theirs a little further in.
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"II*\0", b"MM\0*")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


class BadImage(Exception):
    """An image cannot be used. The message is a clause, to follow the place of the row that names the image."""


@dataclass(frozen=True, slots=True)
class ImageFile:
    """An encoded image: a file of its own, or one that a data file or a request holds."""

    name: str = field(compare=False)
    checksum: str
    """The SHA-256 of its bytes. One user of a server must not be able to forge another's image."""
    size: int
    fetch: Callable[[], bytes] = field(compare=False, repr=False)
    path: Path | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: object) -> "ImageFile":
        """A scorer gets a deep copy of its row. This is immutable, and may refer to an open file."""
        return self

    @property
    def short_name(self) -> str:
        """Its name without its folder. A run may be passed on, and need not tell where its data lay."""
        if self.path:
            return self.path.name
        return PureWindowsPath(self.name).name  # An embedded image keeps the path that it had, on any system.

    def read(self) -> bytes:
        """Returns the bytes, or raises if they are not those that were first read."""
        try:
            content = self.fetch()
        except BadImage as problem:
            raise MacftError(f"An image that was read earlier is gone: {problem}.") from None
        if _checksum(content) != self.checksum:
            raise MacftError(
                f"The image {self.name} has changed since it was first read. Put the earlier file back to go on, or "
                "start again with the new one."
            )
        return content


def from_path(path: Path, checksum: str, size: int) -> ImageFile:
    return ImageFile(str(path), checksum, size, partial(read_path, path), path)


def open_path(path: Path) -> tuple[ImageFile, bytes]:
    """Reads a file of its own for the first time, and returns it with its bytes."""
    content = read_path(path)
    return from_path(path.absolute(), _checksum(content), len(content)), content


def in_memory(name: str, content: bytes) -> ImageFile:
    """Holds the bytes themselves, as suits the few images of one prompt."""
    return ImageFile(name, _checksum(content), len(content), lambda: content)


def spooled(name: str, content: bytes) -> ImageFile:
    """Moves the bytes to a temporary file, so that a data set's embedded images need not fit in memory."""
    checksum = _checksum(content)
    try:
        spool = _Spool.shared()
        offset = spool.add(checksum, content)
    except OSError as error:
        raise MacftError(
            f"Cannot keep the data's embedded images in {cache_folder()}: {error.strerror or first_line(error)}. "
            "Free some space there, or set MACFT_CACHE to another folder."
        ) from error
    return ImageFile(name, checksum, len(content), partial(spool.read, offset, len(content)))


def read_path(path: Path) -> bytes:
    try:
        if not path.is_file():  # Reading a pipe or a device might never end.
            raise BadImage(f"there is no image file {path}")
        check_size(str(path), path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise BadImage(f"cannot read the image {str(path)[:200]}: {error.strerror or first_line(error)}") from None


def check_size(name: str, size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise BadImage(f"the image {name} is over the limit of {readable(MAX_IMAGE_BYTES)}. Save a smaller copy")


def has_image_signature(content: bytes) -> bool:
    """Tells whether bytes begin as an image file's do, and not as those of sound, video or a document."""
    is_bitmap = content[:2] == b"BM" and content[6:10] == bytes(4)
    return content.startswith(_SIGNATURES) or content[8:12] in (b"WEBP", b"avif") or is_bitmap or is_heif(content)


def is_heif(content: bytes) -> bool:
    return content[4:8] == b"ftyp" and content[8:12] in _HEIF_BRANDS


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class _Spool:
    """A temporary file with no name. It is gone once no image refers to it, however the process ends."""

    _latest: "weakref.ref[_Spool] | None" = None

    def __init__(self) -> None:
        self._file = _temporary_file()
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._offsets: dict[str, int] = {}

    @classmethod
    def shared(cls) -> "_Spool":
        """Returns the one that is in use, if any. Rows are read several times, and each image is then stored once."""
        spool = cls._latest() if cls._latest else None
        if spool is None:
            spool = cls()
            cls._latest = weakref.ref(spool)
        return spool

    def add(self, checksum: str, content: bytes) -> int:
        """Returns the offset at which these bytes lie."""
        with self._lock:
            if checksum not in self._offsets:
                offset = self._file.seek(0, os.SEEK_END)
                self._file.write(content)
                self._file.flush()
                self._offsets[checksum] = offset
            return self._offsets[checksum]

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


def _temporary_file() -> IO[bytes]:
    """Prefers macft's cache, since the system's temporary folder is often held in memory."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_folder())
    except OSError:
        return tempfile.TemporaryFile()
