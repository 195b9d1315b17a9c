"""Looking up token embeddings on the host.

The embedding matrices are frozen and a step touches few of their rows, so the rows are read from disk for each
micro-batch. The library's model is given a small matrix of the rows in use, and token ids renumbered to match.
"""

from typing import NamedTuple

import numpy as np

from macft.errors import MacftError
from macft.models.weights.quantization import Quantized, dequantize
from macft.models.weights.store import Weights

NO_TOKEN = -1
"""Stands for the token id of a row that an image's feature will take."""


def embedding_modules(weights: Weights) -> list[str]:
    """Returns the names of the embeddings that token ids index: `embed_tokens`, and Gemma's per-layer one."""
    embed_tokens = weights.spec.embed_tokens
    per_layer = f"{embed_tokens}_per_layer"
    if f"{per_layer}.weight" in weights:
        return [embed_tokens, per_layer]
    return [embed_tokens]


class EmbeddingRows(NamedTuple):
    """The embedding rows that some tokens use."""

    row_indices: np.ndarray
    """(tokens,): the row of each token."""
    matrices: list[np.ndarray]
    """(rows, width) for each of the `embedding_modules`, in whichever float type costs least to get."""
    token_ids: np.ndarray
    """(rows,): the token id of each row, or `NO_TOKEN`."""


class Embeddings:
    """Reads the embedding rows of a micro-batch's tokens."""

    def __init__(self, weights: Weights) -> None:
        self.spec = weights.spec
        self._weights = weights
        self._modules = embedding_modules(weights)

    def __call__(self, tokens: np.ndarray) -> EmbeddingRows:
        vocab_size = self.spec.vocab_size
        if tokens.max() >= vocab_size:
            raise MacftError(
                f"The tokenizer gave token {tokens.max()}, but the model has only {vocab_size:,}. "
                "They do not belong together."
            )
        # Gemma 3n reads row 0 for a token that its smaller embedding lacks, so token 0 always keeps that row.
        token_ids, row_indices = np.unique(np.append(tokens, 0), return_inverse=True)
        matrices = [self._rows(f"{module}.weight", token_ids) for module in self._modules]
        return EmbeddingRows(row_indices[:-1].astype(np.int32), matrices, token_ids)

    @property
    def token_under_images(self) -> int:
        """The token whose rows an image's tokens start from. Gemma 4's per-layer embedding takes the pad token's."""
        if len(self._modules) > 1:
            return int(self.spec.config.pad_token_id)
        return 0

    def with_image_rows(self, tokens: np.ndarray, is_image: np.ndarray) -> EmbeddingRows:
        """Does what a call does, and gives each token that `is_image` marks a row of its own, after the others."""
        row_indices, matrices, token_ids = self(np.where(is_image, self.token_under_images, tokens))
        copied_rows = row_indices[is_image]
        row_indices[is_image] = len(token_ids) + np.arange(len(copied_rows))
        matrices = [np.concatenate([matrix, matrix[copied_rows]]) for matrix in matrices]
        return EmbeddingRows(row_indices, matrices, np.append(token_ids, np.full(len(copied_rows), NO_TOKEN)))

    def _rows(self, name: str, token_ids: np.ndarray) -> np.ndarray:
        has_row = token_ids < self._weights.stored[name].shape[0]
        rows = self._weights.weight(name, np.where(has_row, token_ids, 0))
        if isinstance(rows, Quantized):
            return dequantize(rows)
        return rows
