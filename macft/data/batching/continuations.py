"""Builds the micro-batches of generation, whose rows continue their KV caches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from macft.data.batching.batches import MicroBatch
from macft.data.batching.image_inputs import (
    ImageFeatures,
    ImageInputs,
    SequenceImages,
    embed_with_images,
    lookahead,
    mrope_positions,
)
from macft.data.images.record import ImageTable, is_image_key
from macft.models.embeddings import EmbeddingRows, Embeddings


class Continuation(NamedTuple):
    """The next tokens of a row whose first `start` tokens are in a KV cache."""

    tokens: Sequence[int]
    start: int
    is_long: bool = False
    images: SequenceImages | None = None
    """Those of the row's whole prompt."""

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


def continuation_batch(
    embeddings: Embeddings,
    rows: Sequence[Continuation],
    output_rows: Sequence[int],
    image_features: ImageFeatures | None = None,
) -> MicroBatch:
    """Builds a micro-batch for generation. `output_rows` numbers the rows whose last token's output is needed."""
    token_ids: list[int] = []
    position_ids: list[int] = []
    for row in rows:
        token_ids.extend(row.tokens)
        position_ids.extend(range(row.start, row.stop))
    lengths = [len(row.tokens) for row in rows]
    last_tokens = np.cumsum(lengths, dtype=np.int32) - 1
    embedded, images = _embed(embeddings, image_features, rows, np.array(token_ids))

    vision = embeddings.spec.vision
    rope_positions = None
    if vision and vision.mrope_section and any(row.images for row in rows):
        rope_positions = np.concatenate([mrope_positions(row.images, row.start, row.stop) for row in rows], axis=1)
    tokens_ahead = None
    if vision and vision.bidirectional != "none" and images:
        tokens_ahead = np.concatenate([lookahead(row.images, row.start, row.stop) for row in rows])
        assert not tokens_ahead[last_tokens].any(), "a chunk ends within an image"

    return MicroBatch(
        embedding_indices=embedded.row_indices,
        embedding_rows=embedded.matrices,
        embedding_token_ids=embedded.token_ids,
        position_ids=np.array(position_ids, np.int32),
        is_long=np.repeat([row.is_long for row in rows], lengths),
        layout=None,
        padded_rows=None,
        loss_positions=last_tokens[list(output_rows)],
        images=images,
        mrope_positions=rope_positions,
        lookahead=tokens_ahead,
    )


def _embed(
    embeddings: Embeddings, image_features: ImageFeatures | None, rows: Sequence[Continuation], token_ids: np.ndarray
) -> tuple[EmbeddingRows, ImageInputs | None]:
    """Reads the embedding rows of the flat list, `token_ids`, and the features of any images' tokens in it."""
    keys = token_ids.astype(np.int64)
    table = ImageTable()
    offset = 0
    for row in rows:
        if row.images and row.start < len(row.images.keys):
            in_prompt = row.images.keys[row.start : row.stop]
            keys[offset : offset + len(in_prompt)] = in_prompt
            for image in row.images.records:
                table.add(image)
        offset += len(row.tokens)
    if not table or not is_image_key(keys).any():
        return embeddings(token_ids), None
    return embed_with_images(embeddings, image_features, table, token_ids, keys)
