"""What the text model needs for images: their features, their positions for M-RoPE, and how far ahead they attend.

All of it follows from the placeholder tokens' prefix keys, each of which names an image and a row of its features.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from macft.data.batching.padding import padded
from macft.data.examples import Examples, Tokens
from macft.data.images.record import ImageRecord, ImageTable, index_in_image, is_image_key
from macft.models.embeddings import EmbeddingRows, Embeddings


class ImageFeatures(Protocol):
    """Gives what the vision tower makes of an image: (tokens, 1 + deepstack_layers, hidden_size)."""

    @property
    def is_trained(self) -> bool:
        """Whether the tower is adapted, so that the features change with each step and need their gradient."""

    def get(self, image: ImageRecord) -> np.ndarray: ...

    def add_gradient(self, image: ImageRecord, grad: np.ndarray) -> None:
        """Takes one micro-batch's gradient w.r.t. the image's features, in float32 and times the loss scale."""


@dataclass(frozen=True, eq=False)
class SequenceImages:
    """The images of one sequence, and where they lie in it."""

    keys: np.ndarray
    """int64 (length,): the sequence's prefix keys. Any tokens that are generated after these are text."""
    table: ImageTable

    @staticmethod
    def of(tokens: Tokens) -> "SequenceImages | None":
        """Returns the images of a tokenized sequence, or None if it has none."""
        if not tokens.images:
            return None
        return SequenceImages(np.array(tokens.prefix_keys, np.int64), ImageTable(tokens.images))

    @staticmethod
    def within(examples: Examples, span: slice) -> "SequenceImages | None":
        """Returns the images of the sequence that is this span of the examples' tokens, or None if it has none."""
        if examples.images is None or not is_image_key(examples.keys[span]).any():
            return None
        return SequenceImages(examples.keys[span], examples.images)

    @property
    def records(self) -> tuple[ImageRecord, ...]:
        """The images, in their order."""
        return tuple(image for _, image in self._starts)

    def attached_to(self, tokens: Tokens) -> Tokens:
        """Returns `tokens` with these images. They begin with this sequence, and go on with text."""
        prefix_keys = self.keys.tolist() + tokens.ids[len(self.keys) :]
        return Tokens(tokens.ids, tokens.loss_mask, prefix_keys, self.records)

    @cached_property
    def mrope_positions(self) -> np.ndarray:
        """(3, length): each token's time, row and column, for M-RoPE.

        Text has one position on all three axes. An image's tokens share a time, and count their rows and columns from
        it. The text after an image goes on from the largest of those.
        """
        positions = np.tile(np.arange(len(self.keys), dtype=np.int32), (3, 1))
        for start, image in self._starts:
            stop = start + image.token_count
            in_grid = np.indices((1, *image.grid)).reshape(3, -1)
            positions[:, start:stop] = positions[0, start] + in_grid
            positions[:, stop:] -= image.token_count - max(image.grid)
        return positions

    @cached_property
    def lookahead(self) -> np.ndarray:
        """(length,): for an image's token, how many more of that image's follow it. For text it is 0.

        It is for the families whose attention is bidirectional within an image. No text parts their images' tokens.
        """
        lookahead = np.zeros(len(self.keys), np.int32)
        for start, image in self._starts:
            assert start + image.token_count <= len(lookahead), "the sequence ends within an image"
            lookahead[start : start + image.token_count] = np.arange(image.token_count)[::-1]
        return lookahead

    def cut_outside_images(self, start: int, stop: int) -> int:
        """Returns where the tokens from `start` should end, if `stop` would cut an image in two.

        That is before the image, unless they begin with it.
        """
        if stop >= len(self.keys) or not self.lookahead[stop - 1]:
            return stop
        image_start = stop - int(index_in_image(self.keys[stop]))
        if image_start > start:
            return image_start
        return stop + int(self.lookahead[stop - 1])

    @cached_property
    def _starts(self) -> list[tuple[int, ImageRecord]]:
        """The position of each image's first token, with the image."""
        is_first = is_image_key(self.keys) & (index_in_image(self.keys) == 0)
        return [(start, self.table[self.keys[start]]) for start in np.flatnonzero(is_first).tolist()]


def mrope_positions(images: SequenceImages | None, start: int, stop: int) -> np.ndarray:
    """Returns (3, stop - start): M-RoPE's positions for a span of a sequence, which may reach into generated text."""
    if images is None:
        return np.tile(np.arange(start, stop, dtype=np.int32), (3, 1))
    known = images.mrope_positions
    length = known.shape[1]
    generated = np.arange(max(start, length), stop) - length + known[:, -1].max() + 1
    return np.concatenate([known[:, start:stop], np.tile(generated, (3, 1))], axis=1).astype(np.int32)


def lookahead(images: SequenceImages | None, start: int, stop: int) -> np.ndarray:
    """Returns (stop - start,): `SequenceImages.lookahead` for such a span."""
    if images is None:
        return np.zeros(stop - start, np.int32)
    return padded(images.lookahead[start:stop], stop - start)


@dataclass(frozen=True)
class ImageInputs:
    """The features of a micro-batch's placeholder tokens, each of which has an embedding row of its own."""

    positions: np.ndarray
    """(image tokens,): their flat indices."""
    rows: np.ndarray
    """(image tokens,): their rows in the micro-batch's `embedding_rows`, which are the last ones there."""
    features: np.ndarray
    """float32 (image tokens, 1 + deepstack_layers, hidden_size).

    Each token's first vector takes the place of its row of `embed_tokens`, and so is divided by the scale that the
    model will multiply it by. The others are added to the outputs of the first blocks.
    """
    keys: np.ndarray
    """(image tokens,): their prefix keys."""
    images: ImageTable
    source: ImageFeatures
    embedding_scale: float

    @property
    def needs_gradient(self) -> bool:
        return self.source.is_trained

    def add_gradient(self, grad: np.ndarray) -> None:
        """Hands the gradient w.r.t. `features` to the tower, image by image."""
        for image, tokens in _tokens_by_image(self.keys, self.images):
            image_grad = np.zeros((image.token_count, *grad.shape[1:]), np.float32)
            # An image that follows different prefixes is in the flat list several times.
            np.add.at(image_grad, index_in_image(self.keys[tokens]), grad[tokens])
            image_grad[:, 0] /= self.embedding_scale
            self.source.add_gradient(image, image_grad)


def embed_with_images(
    embeddings: Embeddings, source: ImageFeatures | None, images: ImageTable, token_ids: np.ndarray, keys: np.ndarray
) -> tuple[EmbeddingRows, ImageInputs]:
    """Reads the embedding rows and the features for a flat list with these ids and prefix keys, both (tokens,)."""
    spec = embeddings.spec
    vision = spec.vision
    assert vision and source is not None, "there is no vision tower to give the images' features"
    is_image = is_image_key(keys)
    rows = embeddings.with_image_rows(token_ids, is_image)
    positions = np.flatnonzero(is_image)
    image_keys = keys[positions]

    features = np.empty((len(positions), 1 + vision.deepstack_layers, spec.hidden_size), np.float32)
    for image, tokens in _tokens_by_image(image_keys, images):
        features[tokens] = source.get(image)[index_in_image(image_keys[tokens])]
    scale = vision.embedding_scale
    features[:, 0] /= scale
    return rows, ImageInputs(positions, rows.row_indices[positions], features, image_keys, images, source, scale)


def _tokens_by_image(image_keys: np.ndarray, images: ImageTable) -> list[tuple[ImageRecord, np.ndarray]]:
    """Returns each image that has tokens among `image_keys`, (image tokens,), with the indices of those."""
    first_keys = image_keys - index_in_image(image_keys)
    return [(images[key], np.flatnonzero(first_keys == key)) for key in np.unique(first_keys).tolist()]
