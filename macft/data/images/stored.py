"""Stores images beside their examples, so that a run can be evaluated wherever it is.

The arrays are a JSON index, and the images' files end to end. Past a limit, a file is only named by its path.
"""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from macft.data.images import files
from macft.data.images.files import ImageFile
from macft.data.images.processor import processor_from_json
from macft.data.images.record import STORED_CONTENT, STORED_INDEX, ImageRecord, ImageTable
from macft.errors import MacftError
from macft.files import MIB
from macft.json_types import JsonObject
from macft.models.weights.tensor_files import StoredTensor

MAX_STORED_BYTES = 256 * MIB


def image_arrays(images: Sequence[ImageRecord]) -> dict[str, np.ndarray]:
    """Returns the arrays to write for some images, all of which one processor has read."""
    content = bytearray()
    entries = []
    for image in images:
        file = image.file
        assert file is not None
        entry: JsonObject = {"name": file.short_name, "checksum": file.checksum, "bytes": file.size, "size": image.size}
        if len(content) + file.size <= MAX_STORED_BYTES:
            entry["offset"] = len(content)
            content += file.read()
        elif file.path:
            entry["path"] = str(file.path)
        entries.append(entry)

    processor = images[0].processor
    assert processor is not None
    index = json.dumps({"processor": processor.as_json(), "images": entries}).encode()
    return {STORED_INDEX: np.frombuffer(index, np.uint8), STORED_CONTENT: np.frombuffer(content, np.uint8)}


def load_images(index: StoredTensor, content: StoredTensor) -> ImageTable:
    """Reads what `image_arrays` gave. An image's bytes stay on disk until they are needed."""
    fields = json.loads(index.read().tobytes())
    processor = processor_from_json(fields["processor"])
    return ImageTable(processor.record(_stored_file(entry, content), *entry["size"]) for entry in fields["images"])


def _stored_file(entry: JsonObject, content: StoredTensor) -> ImageFile:
    if "offset" in entry:
        fetch = partial(_read_span, content, entry["offset"], entry["bytes"])
        return ImageFile(entry["name"], entry["checksum"], entry["bytes"], fetch)
    if "path" in entry:
        return files.from_path(Path(entry["path"]), entry["checksum"], entry["bytes"])
    return ImageFile(entry["name"], entry["checksum"], entry["bytes"], _refuse_unstored)


def _read_span(content: StoredTensor, offset: int, size: int) -> bytes:
    values = np.empty(size, np.uint8)
    content.read_into([(offset, values)])
    return values.tobytes()


def _refuse_unstored() -> bytes:
    raise MacftError("This run's held-out images were too large to store with it. Name the data with --data FILE.")
