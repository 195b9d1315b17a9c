"""What an adapter changes in the embedding and the output head.

The changes are folded into the base as its rows are read, so backends and merged exports see an ordinary model.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from macft.models.architecture import Architecture
from macft.models.weights.packed_formats import StoredWeight
from macft.models.weights.quantization import as_float32
from macft.models.weights.store import Weights

LM_HEAD = "lm_head"
_ROWS_AVERAGED, _ROWS_AT_ONCE = 1024, 8192


@dataclass(frozen=True, eq=False)
class TableChange:
    """In this order: another table, LoRA on it, and other rows for some tokens."""

    table: np.ndarray | None = None
    lora: tuple[np.ndarray, np.ndarray] | None = None
    """[vocabulary, rank] and [rank, hidden size]."""
    scale: float = 1.0
    rows: Mapping[int, np.ndarray] = field(default_factory=dict)

    @property
    def whole_size(self) -> int:
        """The vocabulary that its table or its LoRA covers. 0 if it has only some tokens' rows."""
        return max([0, *(len(values) for values in (self.table, self.lora and self.lora[0]) if values is not None)])

    @property
    def size(self) -> int:
        """The least vocabulary that holds it."""
        return max([self.whole_size, *(token + 1 for token in self.rows)])


@dataclass(frozen=True, eq=False)
class Tables:
    embedding: TableChange = field(default_factory=TableChange)
    head: TableChange | None = None
    """None if it changes with the embedding, or is a table of its own that does not change."""
    least_size: int = 0

    def of(self, architecture: Architecture) -> Architecture:
        """The changed model's."""
        changes = [self.embedding, self.head or TableChange()]
        # A whole table has the size that the model was resized to, which may be smaller than a padded base's.
        resized_to = max(change.whole_size for change in changes) or architecture.vocab_size
        size = max(resized_to, self.least_size, *(token + 1 for change in changes for token in change.rows))
        config = copy.deepcopy(architecture.whole_config)
        config.get_text_config().vocab_size, tied = size, architecture.tied and not self.head
        for part in (config, config.get_text_config()) if tied != architecture.tied else ():
            part.tie_word_embeddings = False
        return replace(architecture, whole_config=config, tied=tied, has_dense_head=True)

    def folded_into(self, base: Weights) -> Weights:
        before, weights = base.architecture, copy.copy(base)
        weights.checksum, weights.architecture, weights.stored = base.checksum, self.of(before), dict(base.stored)
        size = weights.architecture.vocab_size
        weights.stored[f"{before.embedding}.weight"] = _changed(
            base.stored[f"{before.embedding}.weight"], self.embedding, size
        )
        if not weights.architecture.tied and (head := base.stored.get(f"{before.lm_head}.weight")):
            weights.stored[f"{weights.architecture.lm_head}.weight"] = _changed(head, self.head or TableChange(), size)
        if bias := base.stored.get(f"{LM_HEAD}.bias"):
            weights.stored[f"{LM_HEAD}.bias"] = bias.changed((size,), lambda own: np.pad(own, (0, size))[:size])
        return weights


def _changed(base: StoredWeight, change: TableChange, size: int) -> StoredWeight:
    @cache
    def filler() -> np.ndarray:
        """For rows past the base's. A row of zeros could outscore every real token."""
        return np.asarray(as_float32(base.read(np.arange(min(_ROWS_AVERAGED, base.shape[0])))).mean(axis=0))

    def read(tokens: np.ndarray) -> np.ndarray:
        is_known = tokens < (base.shape[0] if change.table is None else len(change.table))
        known = np.where(is_known, tokens, 0)
        values = np.array(as_float32(base.read(known) if change.table is None else change.table[known]))
        if not is_known.all():
            values[~is_known] = filler()
        if change.lora:
            is_adapted = tokens < len(change.lora[0])
            values[is_adapted] += change.lora[0][tokens[is_adapted]] * np.float32(change.scale) @ change.lora[1]
        for place in np.flatnonzero(np.isin(tokens, list(change.rows))):
            values[place] = change.rows[int(tokens[place])]
        return values

    return StoredWeight((size, base.shape[1]), partial(_in_slices, read, (size, base.shape[1])))


def _in_slices(
    read: Callable[[np.ndarray], np.ndarray], shape: tuple[int, int], tokens: np.ndarray | None
) -> np.ndarray:
    if tokens is not None:
        return read(np.asarray(tokens))
    whole = np.empty(shape, np.float32)
    for start in range(0, shape[0], _ROWS_AT_ONCE):
        whole[start : start + _ROWS_AT_ONCE] = read(np.arange(start, min(start + _ROWS_AT_ONCE, shape[0])))
    return whole
