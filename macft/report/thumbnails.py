"""Small copies of an example's images, which the report holds within itself."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from macft.data.examples import Examples
from macft.data.images.files import BadImage
from macft.data.images.record import ImageRecord
from macft.errors import MacftError

_MAX_THUMBNAILS = 4


class Thumbnail(NamedTuple):
    url: str
    """A data URL."""
    name: str


def thumbnails(images: Sequence[ImageRecord]) -> list[Thumbnail]:
    """Returns those of the first few images. One that has changed or gone since training is left out."""
    shown = []
    for image in images[:_MAX_THUMBNAILS]:
        from macft.data.images.decoding import thumbnail_url  # It imports Pillow, which text has no need of.

        assert image.file is not None
        with suppress(MacftError, BadImage):
            shown.append(Thumbnail(thumbnail_url(image.name, image.file.read()), image.short_name))
    return shown


def example_thumbnails(examples: Examples, index: int) -> list[Thumbnail]:
    """Returns those of an example's input, which ends where its first answer starts."""
    if examples.images is None:
        return []
    span = examples.spans(index)[0]
    answer_start = int(examples.in_answer[span].argmax())
    return thumbnails(examples.images.used_in(examples.keys[span][:answer_start]))
