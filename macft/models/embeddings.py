"""The tables of token embeddings, looked up on the host.

They are frozen and a step touches few of their rows, so they stay in their file. For each micro-batch, the library's
model is given a table of the rows in use, and tokens numbered to match.
"""

import numpy as np

from macft.errors import MacftError
from macft.models.weights.quantization import Quantized, dequantize
from macft.models.weights.store import Weights


def token_tables(weights: Weights) -> list[str]:
    embedding = weights.architecture.embedding
    return [embedding, *([f"{embedding}_per_layer"] if f"{embedding}_per_layer.weight" in weights else [])]


class Embeddings:
    def __init__(self, weights: Weights) -> None:
        self._weights, self._tables = weights, token_tables(weights)

    def __call__(self, tokens: np.ndarray) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
        """Each token's row, the rows of each table in whichever float type costs least, and each row's token."""
        size = self._weights.architecture.vocab_size
        if tokens.max() >= size:
            raise MacftError(
                f"The tokenizer gave token {tokens.max()}, but the model has only {size:,}. "
                "They do not belong together."
            )
        # Gemma 3n reads row 0 for a token that its smaller table lacks, so that row keeps its place.
        distinct, places = np.unique(np.append(tokens, 0), return_inverse=True)
        return (
            places[:-1].astype(np.int32),
            [self._rows(f"{table}.weight", distinct) for table in self._tables],
            distinct,
        )

    def _rows(self, name: str, tokens: np.ndarray) -> np.ndarray:
        rows = self._weights.weight(name, np.where(tokens < self._weights.stored[name].shape[0], tokens, 0))
        return dequantize(rows) if isinstance(rows, Quantized) else rows
