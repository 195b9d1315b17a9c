"""An image as a model reads it, and the prefix keys that lead from its placeholder tokens back to it.

A placeholder token's key is negative, so it is never a token id. Below the sign it has 47 bits of the image's digest,
and then 16 bits for the token's index in the image.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from macft.data.images.files import ImageFile
from macft.errors import MacftError

if TYPE_CHECKING:
    from macft.data.images.processor import ImageProcessor

STORED_INDEX = "images.index"
STORED_CONTENT = "images.content"
"""The arrays in which a file of examples holds their images."""

_INDEX_BITS = 16
_DIGEST_BITS = 47
MAX_IMAGE_TOKENS = 1 << _INDEX_BITS

PixelInputs = dict[str, np.ndarray]
"""What transformers' image processor gives for one image, such as `pixel_values`, with its names and shapes."""


@dataclass(frozen=True, slots=True)
class ImageRecord:
    """One image, for one model's preprocessing. It holds no pixels, so a data set can have very many."""

    digest: str
    """A SHA-256 of the image's content and of how it is preprocessed. Equal digests mean equal pixel inputs."""
    token_count: int
    """How many placeholder tokens stand for it, which is how many rows of features the tower gives."""
    grid: tuple[int, int]
    """The rows and columns of those tokens, in reading order. For an image in tiles, it is one tile's."""
    pixel_inputs: Callable[[], PixelInputs] = field(compare=False, repr=False)
    """Reads and preprocesses the image. It raises a `MacftError` if the file has changed since it was first read."""
    name: str = field(default="an image", compare=False)
    """What messages call it, such as its path."""
    size: tuple[int, int] = (0, 0)
    """The height and the width of the upright picture, before any resizing."""
    file: ImageFile | None = field(default=None, compare=False, repr=False)
    processor: "ImageProcessor | None" = field(default=None, compare=False, repr=False)
    """With `file`, this is what it was made from. Only storing, showing and tokenizing an image need the two."""

    @property
    def short_name(self) -> str:
        """Its name without any folder."""
        return self.file.short_name if self.file else self.name

    @property
    def first_key(self) -> int:
        """The prefix key of its first placeholder token. The later ones count up from it."""
        digest_bits = int(self.digest[:16], 16) >> (64 - _DIGEST_BITS)
        return (digest_bits << _INDEX_BITS) - (1 << 63)

    @property
    def keys(self) -> range:
        """The prefix keys of its placeholder tokens, in order."""
        return range(self.first_key, self.first_key + self.token_count)


def is_image_key(keys: np.ndarray) -> np.ndarray:
    """Marks the placeholder tokens among prefix keys."""
    return keys < 0


def index_in_image(keys: np.ndarray) -> np.ndarray:
    """Returns, for placeholder tokens' keys, which row of its image's features each one takes."""
    return keys & (MAX_IMAGE_TOKENS - 1)


class ImageTable:
    """Finds images by the prefix keys of their placeholder tokens."""

    def __init__(self, images: Iterable[ImageRecord] = ()) -> None:
        self._by_first_key: dict[int, ImageRecord] = {}
        for image in images:
            self.add(image)

    def __len__(self) -> int:
        return len(self._by_first_key)

    def __iter__(self) -> Iterator[ImageRecord]:
        return iter(self._by_first_key.values())

    def __getitem__(self, key: int) -> ImageRecord:
        """Returns the image that has a placeholder token with this key."""
        return self._by_first_key[int(key) & -MAX_IMAGE_TOKENS]

    def add(self, image: ImageRecord) -> None:
        known = self._by_first_key.setdefault(image.first_key, image)
        if known.digest != image.digest:
            raise MacftError(
                f"By a rare chance, {known.name} and {image.name} have hashes that start alike, so they cannot be "
                "told apart. Save one of them again, or leave it out."
            )

    def starting_in(self, keys: np.ndarray) -> list[ImageRecord]:
        """Returns the images that start among `keys: (tokens,)`, in order, and each as often as it does."""
        image_keys = keys[is_image_key(keys)]
        first_keys = image_keys[index_in_image(image_keys) == 0]
        return [self._by_first_key[key] for key in first_keys.tolist()]

    def used_in(self, keys: np.ndarray) -> list[ImageRecord]:
        """Returns the distinct images that start among `keys: (tokens,)`, in the order of their first use."""
        return list(dict.fromkeys(self.starting_in(keys)))
