"""Splits a step into micro-batches by tokens, and builds on the host all that a backend needs for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from macft.data.batching.hashing import prefix_hashes
from macft.data.batching.image_inputs import (
    ImageFeatures,
    ImageInputs,
    SequenceImages,
    embed_with_images,
    lookahead,
    mrope_positions,
)
from macft.data.batching.layouts import Layout, RowGroups, as_padded_rows, as_row_groups, as_varlen
from macft.data.batching.objectives import Objective, TokenLoss
from macft.data.batching.padding import COARSE, USUAL, Buckets, Rounding, padded, round_up
from macft.data.batching.prefix_levels import sorted_by_prefix
from macft.data.batching.prefix_tree import MIN_PREFIX_SAVING, PrefixTree, TokenSequence, build_prefix_tree
from macft.data.examples import Examples
from macft.models.embeddings import Embeddings
from macft.models.spec import ModelSpec

SMALL_BATCH_TOKENS = 2048
"""Up to this many tokens, a micro-batch on CUDA is replayed as a graph."""

# Attention still sees every sequence whole, so sharing may not stretch a micro-batch without end. These limit its
# slots, as a multiple of its distinct tokens. The second is for models whose blocks run on padded rows.
_MAX_SLOTS_PER_TOKEN = 4
_MAX_PADDED_SLOTS_PER_TOKEN = 2
# What one more micro-batch costs, whatever is in it, in tokens.
_MICRO_BATCH_OVERHEAD = 64
_EXAMPLES_SORTED_AT_ONCE = 4096  # Bounds the time and the host memory of splitting a large data set.
# Past this fraction of the tokens, selecting those that the last layer must compute costs about what it saves.
_MAX_LAST_LAYER_FRACTION = 0.75
# On a GPU each small shape is worth a CUDA graph of its own, and padding it costs next to nothing.
_VARLEN_TOKEN_BUCKETS = Buckets(16, 64)
_LAST_LAYER_BUCKETS = Buckets(8, 8)
# The token limits to try for long examples, as multiples of the longest, and the share of tokens that one must save.
_LIMITS_FOR_LONG_EXAMPLES = (2, 1.25)
_MIN_SAVING_OF_A_HIGHER_LIMIT = 0.1


@dataclass(frozen=True)
class Arrangement:
    """A micro-batch's shapes and indices, which are enough to plan its memory."""

    prefix_tree: PrefixTree
    size: int
    """The length of the flat list: the number of distinct tokens, with padding."""
    layout: Layout
    padded_rows: RowGroups | None
    """Set if blocks, or their convolutions and recurrences, run on padded rows."""
    loss_positions: np.ndarray
    """The flat indices whose outputs are needed, padded with zeros."""
    loss_position_count: int
    """How many of those are not padding."""


@dataclass(frozen=True)
class MicroBatch:
    """The inputs of one forward pass. `tokens` in a shape is the length of the padded, flat list of distinct tokens.

    The embedding matrices stay on disk, so a micro-batch brings the rows that it uses.
    """

    embedding_indices: np.ndarray
    """(tokens,): each token's row in `embedding_rows`."""
    embedding_rows: list[np.ndarray]
    """For each embedding matrix of the model, (rows, width): the rows in use."""
    embedding_token_ids: np.ndarray
    """(rows,): the token id of each of those rows."""
    position_ids: np.ndarray
    """(tokens,): each token's position in its sequence."""
    is_long: np.ndarray
    """bool (tokens,): marks the tokens of sequences so long that LongRoPE (as in Phi-3) uses its long factors."""
    layout: Layout | None
    """Where attention finds each sequence. It is None for rows that continue their KV caches."""
    padded_rows: RowGroups | None
    """Set if blocks, or their convolutions and recurrences, run on padded rows."""
    loss_positions: np.ndarray
    """The flat indices whose outputs are needed, padded with zeros."""
    objective: Objective | None = None
    dropout_keys: np.ndarray | None = None
    """int32 (tokens,): a hash of each token's prefix, from which its dropout mask is drawn."""
    sequence_ids: np.ndarray | None = None
    """(tokens,), for mean pooling: each token's sequence, counted from 1, with 0 for padding."""
    last_layer_positions: np.ndarray | None = None
    """Distinct flat indices that include the loss positions. The last layer may skip all others."""
    token_type_ids: np.ndarray | None = None
    """(tokens,), for pairs in a model such as BERT: which text each token belongs to. None stands for all zeros."""
    images: ImageInputs | None = None
    mrope_positions: np.ndarray | None = None
    """(3, tokens): the positions for M-RoPE, in the place of `position_ids`. Only sequences with images need them."""
    lookahead: np.ndarray | None = None
    """(tokens,), only with no `layout`: how many of the tokens after it each token sees, within its image."""

    @property
    def rope_positions(self) -> np.ndarray:
        """(tokens,): the positions that text is rotated by. With M-RoPE, an image takes fewer than it has tokens."""
        if self.mrope_positions is None:
            return self.position_ids
        return self.mrope_positions[0]

    @property
    def targets(self) -> np.ndarray:
        """(loss_positions,): the token to predict at each loss position."""
        assert isinstance(self.objective, TokenLoss)
        return self.objective.targets

    @property
    def temperature(self) -> float:
        if isinstance(self.objective, TokenLoss):
            return self.objective.temperature
        return 1.0


@dataclass(frozen=True)
class Batcher:
    """Makes micro-batches for one model on one device, in three stages.

    `split` chooses each one's examples, `arrange` works out its shapes and indices, and `fill` builds its arrays.
    """

    spec: ModelSpec
    shift: int
    """1 where a token in the loss mask is predicted from the position before it, and 0 where its own output is read."""
    varlen: bool = False
    """Whether attention takes FlashAttention's variable-length layout."""
    share: bool = True
    """Whether common prefixes are computed once."""
    rounding: Rounding = USUAL
    min_prefix_saving: float = MIN_PREFIX_SAVING
    """The fraction of a micro-batch's tokens that sharing prefixes must save. Below it, none are shared."""
    image_features: ImageFeatures | None = None
    """Only `fill` needs them, and only for examples with images."""

    def sequences(self, examples: Examples, index: int) -> list[TokenSequence]:
        """Returns an example's sequences. For a causal model, each ends at its last loss position."""
        longrope_threshold = self.spec.longrope_threshold
        sequences = []
        for span in examples.spans(index):
            is_long = longrope_threshold is not None and span.stop - span.start > longrope_threshold
            loss_positions = np.flatnonzero(examples.loss_mask[span]) - self.shift
            if not self.spec.family.is_encoder:
                span = slice(span.start, span.start + loss_positions[-1] + 1)
            prefix_keys = None
            if examples.prefix_keys is not None:
                prefix_keys = examples.prefix_keys[span]
            token_type_ids = None
            if examples.token_type_ids is not None:
                token_type_ids = examples.token_type_ids[span]
            images = SequenceImages.within(examples, span)
            tokens = examples.tokens[span]
            sequences.append(TokenSequence(tokens, loss_positions, is_long, prefix_keys, token_type_ids, images))
        return sequences

    def split(self, examples: Examples, indices: Sequence[int], max_tokens: int) -> list[list[int]]:
        """Splits examples into micro-batches of up to `max_tokens` distinct tokens. A longer example goes alone.

        The examples are sorted so that those with a common prefix are neighbours, and cut where that loses least.
        """
        sequences = {}
        for index in indices:
            sequences[index] = sorted(self.sequences(examples, index), key=lambda sequence: sequence.sort_key)
        order = sorted(indices, key=lambda index: sequences[index][0].sort_key)

        # How many distinct tokens each example has at the start of a micro-batch, and adds after its neighbour.
        tokens_alone = np.zeros(len(order), int)
        tokens_added = np.zeros(len(order), int)
        lengths = np.zeros((len(order), examples.width), int)
        previous = None
        for number, index in enumerate(order):
            tokens_alone[number] = self._count_new_tokens(sequences[index], None)
            tokens_added[number] = self._count_new_tokens(sequences[index], previous)
            lengths[number] = [len(sequence.tokens) for sequence in sequences[index]]
            previous = sequences[index][-1]
        cumulative_tokens = np.cumsum(tokens_added)
        cumulative_slots = np.cumsum(lengths.sum(axis=1))

        def furthest_stop(start: int) -> int:
            # The arrays below have one entry for each example at which a micro-batch from `start` could end.
            tokens_before = cumulative_tokens[start] - tokens_alone[start]
            stop = int(np.searchsorted(cumulative_tokens, tokens_before + max_tokens, "right"))
            distinct_tokens = cumulative_tokens[start:stop] - tokens_before
            slots = cumulative_slots[start:stop] - cumulative_slots[start] + lengths[start].sum()
            if self._needs_padded_rows:
                widths = np.maximum.accumulate(lengths[start:stop].max(axis=1))
                row_counts = np.arange(1, len(widths) + 1) * examples.width
                fits = widths * row_counts <= _MAX_PADDED_SLOTS_PER_TOKEN * max_tokens
            else:
                fits = slots <= _MAX_SLOTS_PER_TOKEN * max_tokens
            # Where sharing saves too little, the prefix tree shares nothing, and then every slot is a token.
            is_shared = distinct_tokens <= (1 - self.min_prefix_saving) * slots
            fits &= is_shared | (slots <= max_tokens)
            example_count = int(np.logical_and.accumulate(fits).sum())
            return start + max(1, example_count)

        # Starting a micro-batch at an example computes again the prefix that it shared with its neighbour.
        cut_costs = tokens_alone - tokens_added + _MICRO_BATCH_OVERHEAD
        return [order[span] for span in cheapest_cuts(cut_costs, furthest_stop)]

    def split_data_set(
        self, examples: Examples, indices: Sequence[int], max_tokens: int, may_raise_limit: bool = False
    ) -> list[list[int]]:
        """Does what `split` does, for any number of examples. It may take one of the `higher_limits`, if allowed."""
        if len(indices) > _EXAMPLES_SORTED_AT_ONCE and self._shares_prefixes:
            indices = sorted_by_prefix(examples, indices)
        micro_batches = []
        for start in range(0, len(indices), _EXAMPLES_SORTED_AT_ONCE):
            chunk = indices[start : start + _EXAMPLES_SORTED_AT_ONCE]
            limits = [max_tokens]
            if may_raise_limit:
                limits += self.higher_limits(examples, [chunk], max_tokens)
            micro_batches += self.split(examples, chunk, max(limits))
        return micro_batches

    def higher_limits(self, examples: Examples, steps: Sequence[Sequence[int]], max_tokens: int) -> list[int]:
        """Returns the token limits above `max_tokens` that are worth their memory, from the highest down.

        Questions about a document that nearly fills a micro-batch, or overfills it, share it only in a larger one.
        """
        longest = max(max(examples.token_counts(step), default=0) for step in steps)
        limits = [int(factor * longest) for factor in _LIMITS_FOR_LONG_EXAMPLES]
        limits = [limit for limit in limits if limit > max_tokens]
        if not limits:
            return []

        def computed_tokens(limit: int) -> int:
            micro_batches = [indices for step in steps for indices in self.split(examples, step, limit)]
            return sum(self._prefix_tree(examples, indices).token_count for indices in micro_batches)

        tokens_to_beat = (1 - _MIN_SAVING_OF_A_HIGHER_LIMIT) * computed_tokens(max_tokens)
        return [limit for limit in limits if computed_tokens(limit) <= tokens_to_beat]

    def arrange(self, examples: Examples, indices: Sequence[int]) -> Arrangement:
        """Works out the shapes and indices of the micro-batch that holds these examples."""
        tree = self._prefix_tree(examples, indices)
        token_buckets = _VARLEN_TOKEN_BUCKETS if self.varlen else self.rounding.tokens
        size = round_up(tree.token_count, *token_buckets)

        causal = not self.spec.family.is_encoder
        padded_rows = None
        if self._needs_padded_rows:
            padded_rows = as_padded_rows(tree, size, causal, self.spec.max_position_embeddings, self.rounding)
        tokens_ahead = self._lookahead(tree, size)
        layout: Layout
        if padded_rows and not self.spec.family.runs_on_distinct_tokens:
            layout = padded_rows
        elif self.varlen and tokens_ahead is None:  # FlashAttention takes no mask.
            # Each shape of a small micro-batch takes a CUDA graph, so those get few shapes.
            sizes_per_doubling = 2 if size <= SMALL_BATCH_TOKENS else 16
            layout = as_varlen(tree, size, sizes_per_doubling)
        else:
            layout = as_row_groups(tree, size, causal, self.rounding, tokens_ahead)

        loss_positions = tree.loss_positions
        padded_count = round_up(len(loss_positions), *self.rounding.loss_positions)
        return Arrangement(tree, size, layout, padded_rows, padded(loss_positions, padded_count), len(loss_positions))

    def fill(
        self,
        arrangement: Arrangement,
        embeddings: Embeddings,
        objective: Objective | None,
        dropout_seed: int | None = None,
    ) -> MicroBatch:
        """Builds the micro-batch's arrays, and reads the embedding rows that it uses."""
        tree = arrangement.prefix_tree
        size = arrangement.size
        sequences = tree.sequences
        token_ids = tree.flatten([sequence.tokens for sequence in sequences], size)
        position_ids = tree.flatten([np.arange(len(sequence.tokens)) for sequence in sequences], size)
        is_long = tree.flatten([np.full(len(sequence.tokens), sequence.is_long) for sequence in sequences], size)

        dropout_keys = None
        if dropout_seed is not None:
            hashes = [prefix_hashes(sequence.keys, dropout_seed) for sequence in sequences]
            dropout_keys = tree.flatten(hashes, size)
        sequence_ids = None
        if self.spec.pooling == "mean":
            ids = [np.full(len(sequence.tokens), number, np.int32) for number, sequence in enumerate(sequences, 1)]
            sequence_ids = tree.flatten(ids, size)
        token_type_ids = None
        types = [sequence.token_type_ids for sequence in sequences if sequence.token_type_ids is not None]
        if types:
            token_type_ids = tree.flatten(types, size).astype(np.int32)

        images = None
        rope_positions = None
        table = next((sequence.images.table for sequence in sequences if sequence.images), None)
        if table is None:
            rows = embeddings(token_ids)
        else:
            keys = tree.flatten([sequence.keys for sequence in sequences], size)
            rows, images = embed_with_images(embeddings, self.image_features, table, token_ids, keys)
            rope_positions = self._mrope_positions(tree, size)

        embedding_indices, embedding_rows, embedding_token_ids = rows
        return MicroBatch(
            embedding_indices=embedding_indices,
            embedding_rows=embedding_rows,
            embedding_token_ids=embedding_token_ids,
            position_ids=position_ids.astype(np.int32),
            is_long=is_long,
            layout=arrangement.layout,
            padded_rows=arrangement.padded_rows,
            loss_positions=arrangement.loss_positions,
            objective=objective,
            dropout_keys=dropout_keys,
            sequence_ids=sequence_ids,
            last_layer_positions=self.last_layer_positions(arrangement),
            token_type_ids=token_type_ids,
            images=images,
            mrope_positions=rope_positions,
        )

    def last_layer_positions(self, arrangement: Arrangement) -> np.ndarray | None:
        """Returns the sorted flat indices that the last layer must compute, or None if it should compute them all."""
        if self.spec.pooling == "mean" or not self.spec.family.verified:
            return None
        size = arrangement.size
        is_loss_position = np.zeros(size, bool)
        is_loss_position[arrangement.loss_positions] = True  # This includes index 0 if it pads them.
        count = int(is_loss_position.sum())
        lengths = [round_up(count, *_LAST_LAYER_BUCKETS)]
        if self.rounding is COARSE:
            lengths = [size // 8, size // 2]  # Metal compiles each shape, so it gets only two.
        for length in lengths:
            if count <= length <= _MAX_LAST_LAYER_FRACTION * size:
                # Other tokens make up the length, so that no index comes twice.
                loss_positions_first = np.argsort(~is_loss_position, kind="stable")
                return np.sort(loss_positions_first[:length]).astype(np.int32)
        return None

    @cached_property
    def _needs_padded_rows(self) -> bool:
        return not self.spec.family.runs_on_distinct_tokens or any(
            block.has_convolution_or_recurrence for block in self.spec.blocks
        )

    @property
    def _shares_prefixes(self) -> bool:
        return self.share and not self.spec.family.is_encoder

    def _prefix_tree(self, examples: Examples, indices: Sequence[int]) -> PrefixTree:
        sequences = []
        for index in indices:
            sequences += self.sequences(examples, index)
        return build_prefix_tree(sequences, self._shares_prefixes, self.min_prefix_saving)

    def _lookahead(self, tree: PrefixTree, size: int) -> np.ndarray | None:
        """Returns (size,): how many of the tokens after it each token sees. It is None if attention is causal."""
        vision = self.spec.vision
        if not vision or vision.bidirectional == "none" or not any(sequence.images for sequence in tree.sequences):
            return None
        spans = [lookahead(sequence.images, 0, len(sequence.tokens)) for sequence in tree.sequences]
        return tree.flatten(spans, size)

    def _mrope_positions(self, tree: PrefixTree, size: int) -> np.ndarray | None:
        if not self.spec.vision or not self.spec.vision.mrope_section:
            return None
        spans = [mrope_positions(sequence.images, 0, len(sequence.tokens)).T for sequence in tree.sequences]
        return np.ascontiguousarray(tree.flatten(spans, size).T)

    def _count_new_tokens(self, sequences: list[TokenSequence], previous: TokenSequence | None) -> int:
        """Counts the distinct tokens that sorted sequences add to a prefix tree whose last sequence is `previous`."""
        count = 0
        for sequence in sequences:
            count += len(sequence.tokens)
            if previous and self._shares_prefixes:
                count -= sequence.shared_with(previous)
            previous = sequence
        return count


def cheapest_cuts(costs: np.ndarray, furthest_stop: Callable[[int], int]) -> list[slice]:
    """Cuts a list into spans at the least total cost, by dynamic programming.

    A span that begins at `start` costs `costs[start]`, and may end anywhere up to `furthest_stop(start)`.
    """
    count = len(costs)
    if not count:
        return []
    if furthest_stop(0) == count:
        return [slice(0, count)]

    cost_from = np.zeros(count + 1)
    best_stops = [0] * count
    for start in reversed(range(count)):
        stop = furthest_stop(start)
        # Searching backward picks the longest of the spans that cost the same.
        best_stops[start] = stop - int(cost_from[stop:start:-1].argmin())
        cost_from[start] = costs[start] + cost_from[best_stops[start]]

    spans = []
    start = 0
    while start < count:
        spans.append(slice(start, best_stops[start]))
        start = best_stops[start]
    return spans
