"""The LM head on MLX."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from macft.backends.devices import FastPath
from macft.backends.load_spec import LoadSpec
from macft.backends.mlx import losses
from macft.backends.mlx.arrays import Arrays, upload
from macft.backends.mlx.compiled import CompileCache
from macft.backends.mlx.kernels.quantized_matmul import frozen_arrays, select_rows
from macft.backends.model import LmHead, TargetScores
from macft.backends.streaming.reading import HEAD
from macft.backends.streaming.stream import WeightStream
from macft.backends.token_rows import lm_head_row_grads, match_rows_in_slice
from macft.data.batching.batches import MicroBatch
from macft.data.batching.objectives import LogitScaling, TokenLoss
from macft.models.weights.quantization import Weight


class _Chunk(NamedTuple):
    """Some of one micro-batch's loss positions, whose logits are computed together."""

    batch_number: int
    hidden: mx.array
    """(positions, hidden_size)"""
    targets: mx.array
    """(positions,)"""


class MlxLmHead(LmHead[mx.array, Arrays]):
    """Holds the head's frozen arrays, with the trained rows of any new tokens written into them."""

    ops = losses.LOGIT_OPS

    def __init__(self, load_spec: LoadSpec, stream: WeightStream) -> None:
        super().__init__(load_spec, stream)
        self._config = losses.HeadConfig(self.scaling(), fused=load_spec.device.uses(FastPath.QUANTIZED_MATMUL))
        self._arrays: Arrays = {}
        self._streamed_arrays: Arrays = {}
        self._new_tokens: tuple[int, ...] = ()
        for part, weight in self._resident_weights().items():
            arrays, quantization = frozen_arrays(part, weight, load_spec.device)
            self._arrays.update(arrays)
            if quantization:
                self._config = replace(self._config, quantization=quantization)
        mx.eval(self._arrays)

    def set_trained_rows(self, new_tokens: tuple[int, ...], rows: mx.array) -> None:
        """Puts `rows`, (new tokens, hidden_size), in the place of these tokens' frozen rows."""
        self._new_tokens = new_tokens
        self._trained_rows = rows.astype(getattr(mx, self._load_spec.device.dtype))
        if "weight" in self._arrays:
            self._arrays["weight"][list(new_tokens)] = self._trained_rows
        mx.eval(self._arrays, self._trained_rows)

    def logits(self, hidden: mx.array) -> mx.array:
        if not self._is_streamed:
            return losses.vocabulary_logits(self._config, self._arrays, hidden)
        logits_by_slice = []
        with closing(self.slices()) as slices:
            for _, head in slices:
                logits_by_slice.append(losses.vocabulary_logits(self._config, head, hidden))
                mx.eval(logits_by_slice[-1])
        return mx.concatenate(logits_by_slice, axis=1)

    def slice_logits(self, head: Arrays, hidden: mx.array, scaling: LogitScaling) -> mx.array:
        return losses.vocabulary_logits(replace(self._config, scaling=scaling), head, hidden)

    def slice_hidden_grads(self, head: Arrays, hidden: mx.array, logit_grads: mx.array) -> mx.array:
        return losses.to_hidden(self._config, head, logit_grads.astype(hidden.dtype))

    def score_targets(
        self,
        hiddens: Sequence[mx.array],
        targets: Sequence[np.ndarray],
        chunk_size: int,
        with_grads: bool,
        temperature: float,
        compiled: CompileCache,
        evaluate: Callable[..., object],
    ) -> list[TargetScores[mx.array]]:
        """Scores several micro-batches, `chunk_size` positions at a time. `evaluate` is called on each chunk's result.

        hiddens: for each micro-batch, (positions, hidden_size).
        targets: for each micro-batch, (positions,).
        """
        scaling = self.scaling(temperature)
        chunks = []
        for number, (hidden, batch_targets) in enumerate(zip(hiddens, targets)):
            for start in range(0, len(batch_targets), chunk_size):
                positions = slice(start, start + chunk_size)
                chunks.append(_Chunk(number, hidden[positions], upload(batch_targets[positions])))

        softmaxes = []
        if self.is_sliced:
            softmaxes = self._softmax_over_slices(chunks, scaling, with_grads, compiled, evaluate)

        results_by_batch: list[list[list[mx.array]]] = [[] for _ in hiddens]
        for chunk in chunks:
            if self.is_sliced:
                result = losses.finish_softmax(scaling, with_grads, losses.OnlineSoftmax(*softmaxes.pop(0)))
            else:
                config = replace(self._config, scaling=scaling)
                score = compiled.get(len(chunk.targets), losses.score_targets, config, with_grads)
                result = score(self._arrays, chunk.hidden, chunk.targets)
            evaluate(result)
            results_by_batch[chunk.batch_number].append(result)
        return [_join_chunks(results) for results in results_by_batch]

    def trained_row_grads(
        self, batch: MicroBatch, hidden: mx.array, scores: TargetScores[mx.array], log_prob_grads: mx.array
    ) -> mx.array:
        """Returns the loss's gradient w.r.t. the trained rows, (new tokens, hidden_size).

        hidden: (positions, hidden_size).
        log_prob_grads: (positions,), the loss's gradient w.r.t. each target's log-probability.
        """
        hidden = hidden.astype(mx.float32)
        raw_logits = hidden @ self._trained_rows.astype(mx.float32).T
        if "bias" in self._arrays:
            raw_logits = raw_logits + self._arrays["bias"][list(self._new_tokens)]
        assert isinstance(batch.objective, TokenLoss)
        scaling = self.scaling(batch.temperature)
        return lm_head_row_grads(
            losses.FRAMEWORK, scaling, hidden, raw_logits, batch.objective, self._new_tokens, scores, log_prob_grads
        )

    def _softmax_over_slices(
        self,
        chunks: list[_Chunk],
        scaling: LogitScaling,
        with_grads: bool,
        compiled: CompileCache,
        evaluate: Callable[..., object],
    ) -> list[list[mx.array]]:
        """Returns the fields of each chunk's `OnlineSoftmax`. Every chunk uses a slice before the next is read."""
        if self._is_streamed:
            evaluate = mx.eval  # The work must be done, and not just queued, before the buffer is used again.
        softmaxes = [list(losses.OnlineSoftmax.start(len(chunk.targets))) for chunk in chunks]
        with closing(self.slices()) as slices:
            for first_token, head in slices:
                config = replace(self._config, scaling=scaling)
                for number, chunk in enumerate(chunks):
                    # The first slice is given narrower sums than the others, so it has a shape of its own.
                    shape = (len(chunk.targets), len(head["weight"]), first_token == 0)
                    add_slice = compiled.get(shape, losses.add_vocabulary_slice, config, with_grads)
                    softmaxes[number] = add_slice(head, chunk.hidden, chunk.targets - first_token, softmaxes[number])
                    evaluate(softmaxes[number])
        return softmaxes

    def _resident_slice(self, token_ids: range) -> Arrays:
        rows = slice(token_ids.start, token_ids.stop)
        return select_rows(self._arrays, rows) | self._bias_of(rows)

    def _attach_streamed(self, weights: dict[str, Weight], view: Callable[[np.ndarray], mx.array]) -> None:
        self._streamed_arrays, quantization = frozen_arrays("weight", weights[HEAD], self._load_spec.device, view)
        self._config = replace(self._config, quantization=quantization)

    def _streamed_slice(self, token_ids: range) -> Arrays:
        head = self._streamed_arrays | self._bias_of(slice(token_ids.start, token_ids.stop))
        self._streamed_arrays = {}
        matches = match_rows_in_slice(token_ids, self._new_tokens)
        if len(matches.in_table):
            head["weight"] = head["weight"] + 0  # A copy, so that the buffer itself is not written to.
            head["weight"][matches.in_table.tolist()] = self._trained_rows[matches.in_adapter.tolist()]
        return head

    def _bias_of(self, rows: slice) -> Arrays:
        if "bias" not in self._arrays:
            return {}
        return {"bias": self._arrays["bias"][rows]}


def _join_chunks(results: list[list[mx.array]]) -> TargetScores[mx.array]:
    fields = [mx.concatenate(list(pieces)) for pieces in zip(*results)]
    return TargetScores(*fields)
