"""Micro-batches: splitting a step by tokens, and making everything on the host that a backend needs for one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from macft.data.batching.layouts import Layout, RowGroups, as_padded_rows, as_row_groups, as_varlen
from macft.data.batching.objectives import Objective, TokenLoss, padded
from macft.data.batching.order import cheapest_cuts
from macft.data.batching.packing import COARSE, LEAST_SHARE, USUAL, Packed, Rounding, TokenSequence, pack, round_up
from macft.data.examples import Examples
from macft.models.architecture import Architecture
from macft.models.embeddings import Embeddings

# Attention still sees every sequence whole, so sharing may not stretch a micro-batch without end.
_SLOTS_PER_DISTINCT_TOKEN, _SLOTS_IN_ROWS = 4, 2
_TOKENS_FOR_A_PASS = 64  # What one more micro-batch costs, whatever is in it.
SMALL_BATCH_TOKENS = 2048
_MOST_NEEDED = 0.75  # Past this share of the tokens, picking them out costs about what it saves.


@dataclass(frozen=True)
class Arrangement:
    """A micro-batch's shapes and indices, which are enough to plan its memory."""

    packed: Packed
    size: int
    """Distinct tokens, rounded up."""
    layout: Layout
    rows: RowGroups | None
    """Where blocks, or their convolutions and recurrences, see padded rows."""
    loss_positions: np.ndarray
    """The flat places whose outputs are needed, rounded up."""
    loss_position_count: int


@dataclass(frozen=True)
class MicroBatch:
    tokens: np.ndarray
    """Each distinct token's row in the tables."""
    tables: list[np.ndarray]
    """The rows in use of each table of token embeddings."""
    table_tokens: np.ndarray
    """The token of each of those rows."""
    positions: np.ndarray
    is_long: np.ndarray
    """Marks the tokens of sequences that are past longrope's threshold."""
    layout: Layout | None
    """None for rows that continue their caches."""
    rows: RowGroups | None
    loss_positions: np.ndarray
    objective: Objective | None = None
    dropout_keys: np.ndarray | None = None
    owners: np.ndarray | None = None
    """For a classifier that reads the mean: each token's sequence, counted from 1, and 0 for padding."""
    needed: np.ndarray | None = None
    """Distinct flat places, the loss positions among them. The last block may leave the others unfinished."""

    @property
    def targets(self) -> np.ndarray:
        assert isinstance(self.objective, TokenLoss)
        return self.objective.targets

    @property
    def temperature(self) -> float:
        return self.objective.temperature if isinstance(self.objective, TokenLoss) else 1.0


@dataclass(frozen=True)
class Batcher:
    architecture: Architecture
    shift: int
    """1 where a marked token is predicted from the position before it, and 0 where its own output is wanted."""
    varlen: bool = False
    share: bool = True
    rounding: Rounding = USUAL
    least_share: float = LEAST_SHARE

    def sequences(self, examples: Examples, index: int) -> list[TokenSequence]:
        long_after = self.architecture.long_after
        sequences = []
        for span in examples.spans(index):
            tokens, loss_positions = examples.tokens[span], np.flatnonzero(examples.loss_mask[span]) - self.shift
            needed = tokens if self.architecture.family.is_encoder else tokens[: loss_positions[-1] + 1]
            sequences.append(TokenSequence(needed, loss_positions, long_after is not None and len(tokens) > long_after))
        return sequences

    def split(self, examples: Examples, indices: Sequence[int], cap: int) -> list[list[int]]:
        """Groups examples that share the most, up to `cap` distinct tokens. A longer example goes alone."""
        sequences = {index: sorted(self.sequences(examples, index), key=lambda s: s.sort_key) for index in indices}
        order = sorted(indices, key=lambda index: sequences[index][0].sort_key)
        rows = [sequences[index] for index in order]
        alone = np.array([self._added(own, None) for own in rows], int)
        added = np.array([self._added(own, rows[at - 1][-1] if at else None) for at, own in enumerate(rows)], int)
        lengths = np.array([[len(s.tokens) for s in own] for own in rows], int).reshape(len(rows), examples.width)
        distinct, slots = np.cumsum(added), np.cumsum(lengths.sum(axis=1))

        def reach(start: int) -> int:
            stop = int(np.searchsorted(distinct, cap + distinct[start] - alone[start], "right"))
            whole = slots[start:stop] - slots[start] + lengths[start].sum()
            if self.needs_rows:
                widths = np.maximum.accumulate(lengths[start:stop].max(axis=1))
                fits = widths * np.arange(1, len(widths) + 1) * examples.width <= _SLOTS_IN_ROWS * cap
            else:
                fits = whole <= _SLOTS_PER_DISTINCT_TOKEN * cap
            is_shared = distinct[start:stop] - distinct[start] + alone[start] <= (1 - self.least_share) * whole
            return start + max(1, int(np.logical_and.accumulate(fits & (is_shared | (whole <= cap))).sum()))

        return [order[span] for span in cheapest_cuts(alone - added + _TOKENS_FOR_A_PASS, reach)]

    @cached_property
    def needs_rows(self) -> bool:
        return not self.architecture.family.flat or any(block.mixes_rows for block in self.architecture.blocks)

    def arrange(self, examples: Examples, part: Sequence[int]) -> Arrangement:
        sequences = [sequence for index in part for sequence in self.sequences(examples, index)]
        packed = pack(sequences, self._shares, self.least_share)
        causal, rounding = not self.architecture.family.is_encoder, self.rounding
        # On a GPU each small shape is worth a CUDA graph of its own, and padding it costs next to nothing.
        size = round_up(packed.count, *(16, 64) if self.varlen else rounding.tokens)
        rows = as_padded_rows(packed, size, causal, self.architecture.context, rounding) if self.needs_rows else None
        layout: Layout
        if rows and not self.architecture.family.flat:
            layout = rows
        elif self.varlen:
            layout = as_varlen(packed, size, 2 if size <= SMALL_BATCH_TOKENS else 16)
        else:
            layout = as_row_groups(packed, size, causal, rounding)
        count = len(loss_positions := packed.loss_positions)
        return Arrangement(
            packed, size, layout, rows, padded(loss_positions, round_up(count, *rounding.loss_positions)), count
        )

    def fill(
        self,
        arranged: Arrangement,
        embeddings: Embeddings,
        objective: Objective | None,
        dropout_seed: int | None = None,
    ) -> MicroBatch:
        packed, size = arranged.packed, arranged.size
        tokens = packed.flatten([sequence.tokens for sequence in packed.sequences], size)
        positions = packed.flatten([np.arange(len(sequence.tokens)) for sequence in packed.sequences], size)
        long = packed.flatten([np.full(len(sequence.tokens), sequence.is_long) for sequence in packed.sequences], size)
        keys = None
        if dropout_seed is not None:
            keys = packed.flatten([_prefix_keys(sequence.tokens, dropout_seed) for sequence in packed.sequences], size)
        owners = None
        if self.architecture.pooling == "mean":
            owners = packed.flatten(
                [np.full(len(s.tokens), n, np.int32) for n, s in enumerate(packed.sequences, 1)], size
            )
        return MicroBatch(
            *embeddings(tokens),
            positions.astype(np.int32),
            long,
            arranged.layout,
            arranged.rows,
            arranged.loss_positions,
            objective,
            keys,
            owners,
            needed=self.needed(arranged),
        )

    def needed(self, arranged: Arrangement) -> np.ndarray | None:
        if self.architecture.pooling == "mean" or not self.architecture.family.verified:
            return None
        size, is_picked = arranged.size, np.zeros(arranged.size, bool)
        is_picked[arranged.loss_positions] = True  # With the place that pads them.
        count = int(is_picked.sum())
        sizes = (size // 8, size // 2) if self.rounding is COARSE else (round_up(count, 8, 8),)
        length = next((length for length in sizes if count <= length <= _MOST_NEEDED * size), None)
        return np.sort(np.argsort(~is_picked, kind="stable")[:length]).astype(np.int32) if length else None

    @property
    def _shares(self) -> bool:
        return self.share and not self.architecture.family.is_encoder

    def _added(self, sequences: list[TokenSequence], previous: TokenSequence | None) -> int:
        count = 0
        for sequence in sequences:
            count += len(sequence.tokens) - (sequence.shared_with(previous) if previous and self._shares else 0)
            previous = sequence
        return count


class Continuation(NamedTuple):
    """The next tokens of a row whose first `start` are in a cache."""

    tokens: Sequence[int]
    start: int
    is_long: bool = False


def continuing(embeddings: Embeddings, rows: Sequence[Continuation], loss_positions: Sequence[int]) -> MicroBatch:
    """`loss_positions` numbers the rows whose last token's output is needed."""
    counts = [len(row.tokens) for row in rows]
    tokens = np.array([token for row in rows for token in row.tokens])
    positions = np.array([row.start + place for row in rows for place in range(len(row.tokens))], np.int32)
    is_long, ends = np.repeat([row.is_long for row in rows], counts), np.cumsum(counts, dtype=np.int32) - 1
    return MicroBatch(*embeddings(tokens), positions, is_long, None, None, ends[list(loss_positions)])


def _prefix_keys(tokens: np.ndarray, seed: int) -> np.ndarray:
    """A hash of each prefix. Dropout drawn from it is the same under any split, sharing, backend or resume."""
    places = np.arange(len(tokens), dtype=np.uint64) << np.uint64(32)
    prefixes = np.cumsum(_mixed(places | tokens.astype(np.uint64)), dtype=np.uint64)
    return (_mixed(prefixes ^ _mixed(np.array([seed], np.uint64))) >> np.uint64(32)).astype(np.uint32).view(np.int32)


def _mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))
