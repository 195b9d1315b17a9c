"""What `macft data` reports of a data set's images."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from macft.data.examples import Examples
from macft.data.images.record import is_image_key


class ShownImage(TypedDict):
    """An image of an example."""

    name: str
    width: int
    height: int
    tokens: int
    start: int
    end: int
    """Where it lies among the example's tokens, with any markers between its tiles."""


class ImageSummary(TypedDict):
    """The images of all splits together."""

    distinct: int
    rows: int
    """How many rows have any."""
    tokens: int
    """How many of the examples' tokens stand for images."""
    most_tokens: int
    """The most for one image."""
    largest: list[int]
    """The width and the height of the image with the most pixels."""


def image_summary(splits: Sequence[Examples]) -> ImageSummary:
    images = dict.fromkeys(image for split in splits for image in split.used_images())
    row_count = 0
    token_count = 0
    for split in splits:
        tokens_by_example = np.add.reduceat(is_image_key(split.keys), split.offsets[: -1 : split.width], dtype=np.int64)
        row_count += len(np.unique(split.rows[tokens_by_example > 0]))
        token_count += int(tokens_by_example.sum())
    height, width = max((image.size for image in images), key=lambda size: size[0] * size[1], default=(0, 0))
    return ImageSummary(
        distinct=len(images),
        rows=row_count,
        tokens=token_count,
        most_tokens=max((image.token_count for image in images), default=0),
        largest=[width, height],
    )


def shown_images(split: Examples, span: slice) -> list[ShownImage]:
    """Describes the images of one sequence."""
    sequence = split.tokens_in(span)
    shown = []
    for image, place in zip(sequence.images, sequence.image_spans()):
        height, width = image.size
        name = image.short_name
        shown.append(
            ShownImage(
                name=name, width=width, height=height, tokens=image.token_count, start=place.start, end=place.stop
            )
        )
    return shown
