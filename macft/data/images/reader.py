"""Resolves whatever names an image to a checked record of it. Nothing is ever fetched from a URL."""

import base64
import binascii
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, unquote_to_bytes

import numpy as np

from macft.data.images import files
from macft.data.images.files import BadImage, ImageFile
from macft.data.images.paths import find_file
from macft.data.images.record import ImageRecord
from macft.data.images.references import is_base64_image, is_picture, is_url, unwrapped
from macft.models.base import BaseModel
from macft.models.vision.facts import VISION_FAMILIES
from macft.notices import notice

if TYPE_CHECKING:
    from macft.data.images.processor import ImageProcessor

MAX_IMAGES = 100
"""The most images in one row or prompt."""

_MAX_CHECKING_THREADS = 8


@dataclass
class ImageReader:
    """Reads images for one model. Each is decoded in full, so that a broken one is found before any work is done.

    Where a method takes a `folder`, relative paths start there. With None, no file is opened at all.
    """

    model: BaseModel
    image_size: int | str = "auto"
    is_for_data_set: bool = True
    """Whether it remembers each file that it has read, and keeps embedded images on disk and not in memory."""
    _records: dict[Path | ImageFile, ImageRecord] = field(default_factory=dict)
    _has_noticed_frames: bool = False

    @property
    def refusal(self) -> str | None:
        """Why the model takes no images, as a clause, or None if it takes them."""
        if self.model.spec.vision:
            return None
        if self.model.spec.model_type in VISION_FAMILIES:
            return "this model lacks its vision tower, which mlx-lm's conversions leave out and mlx-vlm's keep"
        return (
            f"macft reads no images with this model ({self.model.spec.full_config.model_type}), only with SmolVLM, "
            "Idefics3, Qwen3-VL, Qwen3.5, Gemma 3 and Gemma 4"
        )

    @property
    def has_read_any(self) -> bool:
        return bool(self._records)

    @cached_property
    def processor(self) -> "ImageProcessor":
        from macft.data.images.processor import open_processor  # It imports Pillow, which text has no need of.

        return open_processor(self.model, self.image_size)

    def read(self, reference: object, folder: Path | None) -> ImageRecord:
        """Reads a path, a data URL, base64 text, bytes, a Pillow image, or an object that holds one of those."""
        if self.refusal:
            raise BadImage(self.refusal)
        source = self._resolve(unwrapped(reference), folder)
        record = self._records.get(source)
        if record is None:
            record = self._check(source)
        if self.is_for_data_set:
            self._records[source] = record
        return record

    def read_all(self, references: Sequence[object], folder: Path | None) -> list[ImageRecord]:
        """Reads the images of one row or prompt."""
        if len(references) > MAX_IMAGES:
            raise BadImage(f"it has {len(references):,} images, and the limit is {MAX_IMAGES}")
        return [self.read(reference, folder) for reference in references]

    def pixel_count(self, reference: object) -> int:
        """Counts an embedded image's pixels from its header. It gives 0 where `read` would refuse without decoding."""
        from macft.data.images.decoding import pixel_count

        if self.refusal:
            return 0
        try:
            file = self._resolve(unwrapped(reference), folder=None)
            assert isinstance(file, ImageFile)
            return pixel_count(file.name, file.read())
        except BadImage:
            return 0

    def read_ahead(self, references: Iterable[tuple[object, Path]]) -> None:
        """Checks files on several cores, so that `read` has them ready. It is left to `read` to report a fault."""
        sources: dict[Path | ImageFile, None] = {}
        for reference, folder in references:
            reference = unwrapped(reference)
            if not is_picture(reference):  # It would be encoded twice.
                with suppress(BadImage):
                    sources[self._resolve(reference, folder)] = None
        unread = [source for source in sources if source not in self._records]
        if len(unread) < 2 or not self.processor:  # The processor is opened here, and not by each thread.
            return

        def check(source: Path | ImageFile) -> None:
            with suppress(BadImage):
                self._records[source] = self._check(source)

        with ThreadPoolExecutor(min(_MAX_CHECKING_THREADS, os.cpu_count() or 1)) as pool:
            list(pool.map(check, unread))

    def _check(self, source: Path | ImageFile) -> ImageRecord:
        from macft.data.images.decoding import inspect

        if isinstance(source, Path):
            file, content = files.open_path(source)
        else:
            files.check_size(source.name, source.size)
            file = source
            content = source.read()
        info = inspect(file.name, content)
        if info.has_more_frames and not self._has_noticed_frames:
            self._has_noticed_frames = True
            notice(f"Of an image with several pages or frames, such as {file.name}, only the first is used.")
        return self.processor.record(file, info.height, info.width)

    def _resolve(self, reference: object, folder: Path | None) -> Path | ImageFile:
        if isinstance(reference, ImageFile):
            return reference
        if isinstance(reference, bytes | bytearray | memoryview):
            return self._embedded("(bytes)", bytes(reference))
        if is_picture(reference) or isinstance(reference, np.ndarray):
            from macft.data.images.decoding import encode

            return self._embedded("(pixels)", encode("(pixels)", reference))
        if not isinstance(reference, str | os.PathLike):
            raise BadImage(f"an image should be a path, a data URL or a file's bytes, not a {type(reference).__name__}")

        text = os.fspath(reference).strip()
        if text[:5].lower() == "data:":
            return self._embedded("(data URL)", _data_url_content(text))
        if is_base64_image(text):
            return self._embedded("(base64)", _from_base64(text))
        if folder is None:
            raise BadImage("an image must be sent as a data URL, such as data:image/png;base64,...")
        if is_url(text):
            raise BadImage(f"the image {text[:100]} is a URL, and macft fetches none. Download it, and give its path")
        return find_file(text, folder)

    def _embedded(self, name: str, content: bytes) -> ImageFile:
        files.check_size(name, len(content))
        if self.is_for_data_set:
            return files.spooled(name, content)
        return files.in_memory(name, content)


def _data_url_content(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if header.lower().endswith(";base64"):
        return _from_base64(unquote(payload))
    return unquote_to_bytes(payload)


def _from_base64(text: str) -> bytes:
    """Takes either alphabet, with line breaks or without padding."""
    files.check_size("(base64)", len(text) * 3 // 4)
    compact = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(compact + "=" * (-len(compact) % 4), altchars=b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise BadImage("an image's base64 text is damaged") from None
