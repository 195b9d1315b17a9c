"""The changes that an adapter makes to `embed_tokens` and `lm_head`.

They are folded into the base as its rows are read, so backends and merged exports see an ordinary model.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from macft.models.spec import LM_HEAD, ModelSpec
from macft.models.weights.packed_formats import StoredWeight
from macft.models.weights.quantization import Weight, as_float32
from macft.models.weights.store import Weights

# The mean of this many rows is near enough to that of all, and quick to read.
_ROWS_AVERAGED = 1024
# An entire matrix is computed in slices, so that the intermediate arrays stay small.
_ROWS_AT_ONCE = 8192


class LowRank(NamedTuple):
    """The two factors of a LoRA update, `left @ right`, to a matrix that has a row for each token."""

    left: np.ndarray
    """(vocab_size, rank)"""
    right: np.ndarray
    """(rank, hidden_size)"""

    @property
    def rank(self) -> int:
        return len(self.right)


@dataclass(frozen=True, eq=False)
class MatrixChange:
    """The changes to a matrix of (vocab_size, hidden_size). They apply in the order of these fields."""

    weight: np.ndarray | None = None
    """A matrix that takes the place of the base's."""
    lora: LowRank | None = None
    scale: float = 1.0
    """The factor on the LoRA update."""
    rows: Mapping[int, np.ndarray] = field(default_factory=dict)
    """The rows that take the place of some tokens', each of (hidden_size,)."""

    @property
    def resized_to(self) -> int:
        """The vocabulary size that its `weight` or its `lora` covers, or 0 if it has only some tokens' rows."""
        size = 0
        if self.weight is not None:
            size = len(self.weight)
        if self.lora:
            size = max(size, len(self.lora.left))
        return size

    @property
    def min_vocab_size(self) -> int:
        """The smallest vocabulary that holds all of the change."""
        return max(self.resized_to, max(self.rows, default=-1) + 1)


@dataclass(frozen=True, eq=False)
class EmbeddingChanges:
    """All that an adapter changes in a model's input and output embeddings."""

    embed_tokens: MatrixChange = field(default_factory=MatrixChange)
    lm_head: MatrixChange | None = None
    """None if the head is tied and changes with the embedding, or if it is untied and does not change."""
    min_vocab_size: int = 0
    """The size to which the vocabulary grows for new tokens."""
    _changed_specs: dict[ModelSpec, ModelSpec] = field(default_factory=dict, init=False, repr=False)

    @property
    def matrix_changes(self) -> list[MatrixChange]:
        """The embedding's change, and the head's if it has one."""
        if self.lm_head:
            return [self.embed_tokens, self.lm_head]
        return [self.embed_tokens]

    def changed_spec(self, base: ModelSpec) -> ModelSpec:
        """Returns the spec of the changed model. For one base, it is always the same object."""
        if base not in self._changed_specs:
            self._changed_specs[base] = self._make_spec(base)
        return self._changed_specs[base]

    def folded_into(self, base: Weights) -> Weights:
        """Returns the weights of the changed model. Nothing is computed until its rows are read."""
        spec = self.changed_spec(base.spec)
        vocab_size = spec.vocab_size

        embedding = base.stored[f"{base.spec.embed_tokens}.weight"]
        changed = {f"{spec.embed_tokens}.weight": _changed_weight(embedding, self.embed_tokens, vocab_size)}

        head = base.stored.get(f"{base.spec.lm_head}.weight")
        if head and not spec.tie_word_embeddings:
            changed[f"{spec.lm_head}.weight"] = _changed_weight(head, self.lm_head or MatrixChange(), vocab_size)

        def resize_bias(values: Weight) -> np.ndarray:
            return np.pad(np.asarray(values), (0, vocab_size))[:vocab_size]

        bias = base.stored.get(f"{LM_HEAD}.bias")
        if bias:
            changed[f"{LM_HEAD}.bias"] = bias.changed((vocab_size,), resize_bias)
        return base.with_changes(spec, changed)

    def _make_spec(self, base: ModelSpec) -> ModelSpec:
        # An entire matrix has the size that the model was resized to, which may be smaller than a padded base's.
        resized_to = max(change.resized_to for change in self.matrix_changes)
        needed = max(change.min_vocab_size for change in self.matrix_changes)
        config = copy.deepcopy(base.full_config)
        config.get_text_config().vocab_size = max(resized_to or base.vocab_size, needed, self.min_vocab_size)

        is_tied = base.config_ties_embeddings
        if is_tied and self.lm_head:
            is_tied = False
            config.tie_word_embeddings = False
            config.get_text_config().tie_word_embeddings = False
        return replace(
            base, full_config=config, config_ties_embeddings=is_tied, has_dense_head=True, before_changes=base
        )


def _changed_weight(base: StoredWeight, change: MatrixChange, vocab_size: int) -> StoredWeight:
    matrix = _ChangedMatrix(base, change, vocab_size)
    return StoredWeight(matrix.shape, matrix.read)


class _ChangedMatrix:
    """Computes the rows of a changed matrix, in float32, as they are asked for."""

    def __init__(self, base: StoredWeight, change: MatrixChange, vocab_size: int) -> None:
        self.shape = (vocab_size, base.shape[1])
        self._base = base
        self._change = change

    def read(self, tokens: np.ndarray | None) -> np.ndarray:
        """Returns these tokens' rows, as (tokens, hidden_size), or with None the entire matrix."""
        if tokens is not None:
            return self._rows(np.asarray(tokens))
        matrix = np.empty(self.shape, np.float32)
        for start in range(0, len(matrix), _ROWS_AT_ONCE):
            stop = min(start + _ROWS_AT_ONCE, len(matrix))
            matrix[start:stop] = self._rows(np.arange(start, stop))
        return matrix

    def _rows(self, tokens: np.ndarray) -> np.ndarray:
        change = self._change
        if change.weight is None:
            has_row = tokens < self._base.shape[0]
            stored_rows = self._base.read(np.where(has_row, tokens, 0))
        else:
            has_row = tokens < len(change.weight)
            stored_rows = change.weight[np.where(has_row, tokens, 0)]
        rows = np.array(as_float32(stored_rows))
        if not has_row.all():
            rows[~has_row] = self._mean_row

        if change.lora:
            is_adapted = tokens < len(change.lora.left)
            scaled_left = change.lora.left[tokens[is_adapted]] * np.float32(change.scale)
            rows[is_adapted] += scaled_left @ change.lora.right

        is_replaced = np.isin(tokens, list(change.rows))
        for index in np.flatnonzero(is_replaced):
            rows[index] = change.rows[int(tokens[index])]
        return rows

    @cached_property
    def _mean_row(self) -> np.ndarray:
        """The row for tokens past the base's. A row of zeros could outscore every real token."""
        first_tokens = np.arange(min(_ROWS_AVERAGED, self._base.shape[0]))
        return np.asarray(as_float32(self._base.read(first_tokens)).mean(axis=0))
