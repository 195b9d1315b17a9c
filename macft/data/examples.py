"""Tokenized examples, in flat arrays: five bytes a token, however many rows there are."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from macft.models.weights.tensor_files import read_tensors, write_tensors

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_CELLS_AT_ONCE = 1 << 24


@dataclass(slots=True)
class Tokens:
    ids: list[int]
    loss_mask: bytearray
    """1 for each token that the model learns to predict."""


@dataclass(frozen=True)
class Examples:
    tokens: np.ndarray
    loss_mask: np.ndarray
    """bool [tokens]. It is stored as `trained`."""
    offsets: np.ndarray
    """Where each sequence starts, and then where the last one ends."""
    rows: np.ndarray
    """For each example, the number of the row that it came from. A long text gives several."""
    labels: "csr_array | None" = None
    """bool [examples, labels]. Sparse, since both may run to many thousands."""
    reference: np.ndarray | None = None
    """For preference pairs: how much the model preferred the chosen answer when training began."""
    answers: np.ndarray | None = None
    """Marks the answers' tokens, where more than those are trained."""
    groups: np.ndarray | None = None
    """For each example, the number of the first row with the same input."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def in_answer(self) -> np.ndarray:
        return self.loss_mask if self.answers is None else self.answers

    @property
    def independent_units(self) -> np.ndarray:
        """For each example, a number that it shares with those whose results go with its own."""
        return self.rows if self.groups is None else self.groups

    @property
    def width(self) -> int:
        """Sequences per example: 2 for preference pairs, else 1."""
        return (len(self.offsets) - 1) // max(1, len(self))

    @property
    def lengths(self) -> np.ndarray:
        """[examples, width]."""
        return np.diff(self.offsets).reshape(len(self), self.width)

    def spans(self, example: int) -> list[slice]:
        edges = self.offsets[example * self.width : (example + 1) * self.width + 1].tolist()
        return [slice(start, end) for start, end in zip(edges, edges[1:])]  # noqa: RUF007

    def token_counts(self, examples: Sequence[int]) -> list[int]:
        firsts = np.asarray(examples, np.int64) * self.width
        return (self.offsets[firsts + self.width] - self.offsets[firsts]).tolist()

    def sequences(self, example: int) -> list[np.ndarray]:
        return [self.tokens[span] for span in self.spans(example)]

    def take(self, chosen: np.ndarray) -> "Examples":
        """The examples where `chosen` is true, in their order."""
        lengths = self.lengths
        kept = np.repeat(chosen, lengths.sum(axis=1))
        offsets = np.concatenate([[0], np.cumsum(lengths[chosen])])
        labels, reference, groups = (
            None if values is None else values[chosen] for values in (self.labels, self.reference, self.groups)
        )
        answers = None if self.answers is None else self.answers[kept]
        rows = self.rows[chosen]
        return Examples(self.tokens[kept], self.loss_mask[kept], offsets, rows, labels, reference, answers, groups)

    def first(self, count: int) -> "Examples":
        return self.take(np.arange(len(self)) < count)

    def row_hashes(self) -> np.ndarray:
        """A hash of each row's tokens, for finding repeats."""
        starts = self.offsets[np.flatnonzero(np.diff(self.rows, prepend=-1)) * self.width].tolist()
        ends = [*starts[1:], len(self.tokens)]
        return np.fromiter((token_hash(self.tokens[a:b]) for a, b in zip(starts, ends)), np.uint64, len(starts))

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, values in self._arrays().items():
            if name == "labels":
                rows = _CELLS_AT_ONCE // values.shape[1]
                for start in range(0, len(self), rows):
                    digest.update(values[start : start + rows].toarray().data)
            elif name not in ("rows", "reference", "groups"):
                digest.update(np.ascontiguousarray(values).data)
        return digest.hexdigest()

    def save(self, path: Path) -> None:
        arrays = self._arrays()
        arrays["trained"] = arrays.pop("loss_mask")
        if self.labels is not None:
            arrays["labels"] = self.labels.toarray()
        write_tensors(path, arrays)

    @staticmethod
    def load(path: Path) -> "Examples":
        arrays: dict[str, Any] = read_tensors(path)
        arrays["loss_mask"] = arrays.pop("trained")
        if "labels" in arrays:
            arrays["labels"] = sparse_marks(arrays["labels"])
        return Examples(**arrays)

    def _arrays(self) -> dict[str, Any]:
        return {name: values for name, values in vars(self).items() if values is not None}


def token_hash(tokens: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(tokens.tobytes())


def sparse_marks(*marks: Any) -> "csr_array":
    """From whatever `csr_array` takes."""
    from scipy.sparse import csr_array  # Slow to import, and only classifiers need it.

    return csr_array(*marks, dtype=bool)


class ExampleBuilder:
    def __init__(self) -> None:
        self._tokens, self._loss_mask = array("i"), bytearray()
        self._offsets, self._rows = array("q", [0]), array("q")

    def add(self, row: int, *sequences: Tokens) -> None:
        for sequence in sequences:
            self._tokens.fromlist(sequence.ids)
            self._loss_mask += sequence.loss_mask
            self._offsets.append(len(self._tokens))
        self._rows.append(row)

    def build(self) -> Examples:
        offsets, rows = np.array(self._offsets, np.int64), np.array(self._rows, np.int64)
        return Examples(np.frombuffer(self._tokens, np.int32), np.frombuffer(self._loss_mask, bool), offsets, rows)
