"""The LM head's work on several tokens at each loss position: finding the likeliest, and scoring soft targets.

Both see the vocabulary as a few *classes*: one for each chosen token, and a last one for all the rest. The rest's logit
is the logsumexp of its own tokens, and is never taken as a difference from 1, so it stays exact however small it is.

This is written once for both backends, over `LogitOps`. Logits exist for one chunk of positions and one slice of the
head at a time.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from macft.backends.model import LmHead, LogitOps, TargetScores
from macft.data.batching.objectives import Array, LogitScaling, SoftTargetLoss, TopK

# This is added to a logit to take it out of a softmax. It is finite, so that a slice may have no other logits.
_MASK = -1e30


class _Chunk(NamedTuple):
    """Some of one micro-batch's loss positions, whose logits are computed together."""

    batch_number: int
    positions: slice
    hidden: Array
    """(positions, hidden_size)"""


class _Classes(NamedTuple):
    """The logits of each position's classes, from some slices of the vocabulary or from all."""

    tokens: Array
    """(positions, chosen tokens)"""
    token_logits: Array
    """(positions, chosen tokens)"""
    rest_logit: Array
    """(positions,)"""


class _Likeliest(NamedTuple):
    """Each position's likeliest token. Both fields are (positions,)."""

    token: Array
    logit: Array


def find_top_tokens(lm_head: LmHead, hiddens: Sequence[Array], top_k: TopK, chunk_size: int) -> list[Array]:
    """Returns what `TopK.unpack` reads, for each micro-batch's `hiddens`: (positions, hidden_size)."""
    ops = lm_head.ops
    xp = ops.framework.xp
    scaling = lm_head.scaling()
    chunks = list(_chunks(hiddens, chunk_size))
    classes: dict[int, _Classes] = {}
    with closing(lm_head.slices()) as slices:
        for first_token, head in slices:
            for number, chunk in enumerate(chunks):
                # The logits get no name, so that they are freed before the next chunk's are computed.
                top = _top_of_slice(ops, lm_head.slice_logits(head, chunk.hidden, scaling), first_token, top_k)
                if number in classes:
                    top = _top_of_both(ops, classes[number], top, top_k.count)
                classes[number] = top
                ops.evaluate(list(top))
            del head  # Before the next slice is dequantized.

    packed = []
    for top in classes.values():
        log_probs, _ = _log_softmax(ops, top)
        packed.append(xp.concatenate([ops.to_float32(top.tokens), log_probs], 1))
    return _by_batch(ops, chunks, packed)


def _top_of_slice(ops: LogitOps, logits: Array, first_token: int, top_k: TopK) -> _Classes:
    """Finds the likeliest of a slice's tokens, and may overwrite its `logits`: (positions, tokens in the slice)."""
    xp = ops.framework.xp
    candidate_count = min(logits.shape[1], top_k.vocab_size - first_token)
    if candidate_count <= 0:
        no_tokens = ops.top_columns(logits, 1)[:, :0]
        return _Classes(no_tokens, logits[:, :0], xp.logsumexp(logits, 1))
    columns = ops.top_columns(logits[:, :candidate_count], min(top_k.count, candidate_count))
    token_logits = ops.gather(logits, columns)
    others = ops.scatter_add(logits, columns, xp.zeros_like(token_logits) + _MASK)
    return _Classes(columns + first_token, token_logits, xp.logsumexp(others, 1))


def _top_of_both(ops: LogitOps, first: _Classes, second: _Classes, count: int) -> _Classes:
    """Keeps the likeliest tokens of two parts of the vocabulary. The others join the rest."""
    xp = ops.framework.xp
    tokens = xp.concatenate([first.tokens, second.tokens], 1)
    logits = xp.concatenate([first.token_logits, second.token_logits], 1)
    kept = _top_of_slice(ops, logits, 0, TopK(count, vocab_size=logits.shape[1]))
    rest_logit = xp.logaddexp(xp.logaddexp(first.rest_logit, second.rest_logit), kept.rest_logit)
    return _Classes(ops.gather(tokens, kept.tokens), kept.token_logits, rest_logit)


def score_soft_targets(
    lm_head: LmHead, hiddens: Sequence[Array], objectives: Sequence[SoftTargetLoss], chunk_size: int, with_grads: bool
) -> list[TargetScores]:
    """Scores each micro-batch's soft targets from its `hiddens`: (positions, hidden_size).

    The gradient needs each position's whole softmax. So a sliced head is gone through a second time for it, where a
    whole one still has the chunk's logits.
    """
    ops = lm_head.ops
    scaling = lm_head.scaling(objectives[0].temperature)
    chunks = list(_chunks(hiddens, chunk_size))
    softmaxes = [_SoftTargetSoftmax(lm_head, scaling, chunk, objectives[chunk.batch_number]) for chunk in chunks]
    needs_second_pass = with_grads and lm_head.is_sliced
    if needs_second_pass:
        lm_head.expect_second_pass()

    with closing(lm_head.slices()) as slices:
        for first_token, head in slices:
            for softmax in softmaxes:
                other_logits = softmax.add_slice(head, first_token, finds_likeliest=not with_grads)
                if with_grads and not needs_second_pass:
                    softmax.add_gradient(head, first_token, other_logits)
                del other_logits
                softmax.evaluate()
            del head  # Before the next slice is dequantized.
    if needs_second_pass:
        with closing(lm_head.slices()) as slices:
            for first_token, head in slices:
                for softmax in softmaxes:
                    softmax.add_gradient(head, first_token)
                    softmax.evaluate()
                del head

    chunk_scores = [softmax.finish() for softmax in softmaxes]
    fields = [_by_batch(ops, chunks, values) for values in zip(*chunk_scores)]
    return [TargetScores(*batch_fields) for batch_fields in zip(*fields)]


class _SoftTargetSoftmax:
    """One chunk's softmax over its classes, and its gradient, each summed over the slices of the head."""

    def __init__(self, lm_head: LmHead, scaling: LogitScaling, chunk: _Chunk, objective: SoftTargetLoss) -> None:
        self._lm_head = lm_head
        self._ops = lm_head.ops
        self._xp = lm_head.ops.framework.xp
        self._scaling = scaling
        self._hidden = chunk.hidden
        upload = lm_head.ops.framework.upload
        self._target_probs = upload(objective.target_probs[chunk.positions])
        tokens = objective.targets[chunk.positions]
        no_logits = upload(np.zeros(tokens.shape, np.float32))
        self._classes = _Classes(upload(tokens), no_logits, rest_logit=no_logits[:, 0] + _MASK)
        self._likeliest: _Likeliest | None = None
        self._hidden_grads: Array | None = None

    def add_slice(self, head: object, first_token: int, *, finds_likeliest: bool) -> Array:
        """Adds a slice to the softmax, and returns its logits with the chosen tokens' masked: (positions, tokens)."""
        xp = self._xp
        logits = self._lm_head.slice_logits(head, self._hidden, self._scaling)
        if finds_likeliest:
            self._update_likeliest(logits, first_token)
        columns, is_in_slice = self._columns(first_token, logits.shape[1])
        token_logits = xp.where(is_in_slice, self._ops.gather(logits, columns), self._classes.token_logits)
        other_logits = self._masked(logits, first_token)
        rest_logit = xp.logaddexp(self._classes.rest_logit, xp.logsumexp(other_logits, 1))
        self._classes = _Classes(self._classes.tokens, token_logits, rest_logit)
        return other_logits

    def add_gradient(self, head: object, first_token: int, other_logits: Array | None = None) -> None:
        """Adds a slice's part of the gradient, once the softmax is complete. It overwrites `other_logits`."""
        ops = self._ops
        if other_logits is None:
            other_logits = self._masked(self._lm_head.slice_logits(head, self._hidden, self._scaling), first_token)
        # The gradient of a soft target's log-probability w.r.t. a class's logit is the target's share less the model's.
        log_probs, _ = _log_softmax(ops, self._classes)
        class_grads = self._target_probs - self._xp.exp(log_probs)
        token_grads = class_grads[:, :-1]
        cap_slope = None
        if self._scaling.logit_cap:
            token_grads = token_grads * self._cap_slope(self._classes.token_logits)
            cap_slope = self._cap_slope(other_logits)

        # The rest's gradient is divided among its tokens by their softmax, which is 0 for the chosen ones.
        other_logits -= self._classes.rest_logit[:, None]
        logit_grads = ops.exp(other_logits)
        logit_grads *= class_grads[:, -1:]
        if cap_slope is not None:
            logit_grads *= cap_slope
        columns, is_in_slice = self._columns(first_token, logit_grads.shape[1])
        logit_grads = ops.scatter_add(logit_grads, columns, token_grads * is_in_slice)

        hidden_grads = ops.to_float32(self._lm_head.slice_hidden_grads(head, self._hidden, logit_grads))
        if self._hidden_grads is not None:
            hidden_grads += self._hidden_grads
        self._hidden_grads = hidden_grads

    def evaluate(self) -> None:
        """Has the work so far done, which frees its logits, and lets a streamed slice's buffer be used again."""
        arrays = [*self._classes, *(self._likeliest or ())]
        if self._hidden_grads is not None:
            arrays.append(self._hidden_grads)
        self._ops.evaluate(arrays)

    def finish(self) -> TargetScores:
        class_log_probs, logsumexp = _log_softmax(self._ops, self._classes)
        log_probs = (self._target_probs * class_log_probs).sum(1)
        if self._hidden_grads is None:
            assert self._likeliest
            return TargetScores(log_probs, top_token=self._likeliest.token)
        self._hidden_grads *= self._scaling.logit_scale
        return TargetScores(log_probs, self._hidden_grads, logsumexp, self._classes.rest_logit)

    def _columns(self, first_token: int, slice_size: int) -> tuple[Array, Array]:
        """Returns the slice's nearest column to each chosen token, and whether that is the token's own."""
        offsets = self._classes.tokens - first_token
        columns = self._xp.clip(offsets, 0, slice_size - 1)
        return columns, columns == offsets

    def _masked(self, logits: Array, first_token: int) -> Array:
        columns, is_in_slice = self._columns(first_token, logits.shape[1])
        return self._ops.scatter_add(logits, columns, self._ops.to_float32(is_in_slice) * _MASK)

    def _update_likeliest(self, logits: Array, first_token: int) -> None:
        columns = logits.argmax(1)
        token = columns + first_token
        logit = self._ops.gather(logits, columns[:, None])[:, 0]
        if self._likeliest:
            token = self._xp.where(logit > self._likeliest.logit, token, self._likeliest.token)
            logit = self._xp.maximum(logit, self._likeliest.logit)
        self._likeliest = _Likeliest(token, logit)

    def _cap_slope(self, capped_logits: Array) -> Array:
        """Returns the soft cap's derivative, `1 - (logit / cap) ** 2`, with 0 for a masked logit."""
        slope = capped_logits / self._scaling.logit_cap
        slope *= slope
        slope *= -1
        slope += 1
        return self._xp.clip(slope, 0, 1)


def _log_softmax(ops: LogitOps, classes: _Classes) -> tuple[Array, Array]:
    """Returns the classes' log-probabilities, (positions, chosen tokens + 1), and their logsumexp, (positions,)."""
    xp = ops.framework.xp
    logits = xp.concatenate([classes.token_logits, classes.rest_logit[:, None]], 1)
    logsumexp = xp.logsumexp(logits, 1)
    # GPT-2's logits lie near -100, where their logsumexp is rounded by 1e-5. Normalising again takes that error out.
    log_probs = logits - logsumexp[:, None]
    return log_probs - xp.logsumexp(log_probs, 1)[:, None], logsumexp


def _chunks(hiddens: Sequence[Array], chunk_size: int) -> Iterator[_Chunk]:
    for number, hidden in enumerate(hiddens):
        for start in range(0, len(hidden), chunk_size):
            positions = slice(start, start + chunk_size)
            yield _Chunk(number, positions, hidden[positions])


def _by_batch(ops: LogitOps, chunks: Sequence[_Chunk], values: Sequence[Array | None]) -> list[Array | None]:
    """Joins the chunks' `values` into one array for each micro-batch. If they are None, so is each of those."""
    pieces: dict[int, list[Array | None]] = {}
    for chunk, value in zip(chunks, values):
        pieces.setdefault(chunk.batch_number, []).append(value)
    if values[0] is None:
        return [None] * len(pieces)
    return [ops.framework.xp.concatenate(batch_pieces) for batch_pieces in pieces.values()]
