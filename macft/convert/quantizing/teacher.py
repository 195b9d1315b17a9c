"""Running the tuned model on the calibration examples: for its top tokens, and to round each block as it passes."""

from functools import partial

import numpy as np

from macft.backends import host_memory
from macft.backends.probes import InputMoments, InputProbe
from macft.convert.merging import merged_block
from macft.convert.quantizing.rounding import hessian_shape
from macft.convert.quantizing.steps import Steps
from macft.convert.quantizing.store import RoundedMatrices
from macft.convert.request import ExportRequest
from macft.data.batching.objectives import TopK, TopTokens
from macft.errors import MacftError
from macft.notices import tracked
from macft.runtime.engine import Engine
from macft.tasks.common.loss_positions import target_counts

_TOP_TOKENS = 64
# The examples that only give top tokens go through the blocks in groups of about this many tokens.
_GROUP_TOKENS = 4096


class _NotFinite(Exception):
    """The model's activations have overflowed."""


class Teacher:
    """The source's model as it was trained, loaded in `engine`."""

    def __init__(self, engine: Engine, request: ExportRequest, steps: Steps, rounded: RoundedMatrices) -> None:
        self._engine = engine
        self._request = request
        self._steps = steps
        self._rounded = rounded
        self._top_tokens: dict[int, TopTokens] = {}

        # From the original weights, rounding to training's grid still aims at the weights that training had.
        source = request.source
        self._starts_from_original = request.merge_into == "original" and source.bits == request.bits
        self._base = source.model.weights(source.bits) if self._starts_from_original else request.base

        shapes = {name: self._base.stored[name].shape for name in rounded.grids}
        self._hessian_shapes = {name: hessian_shape(shape, rounded.grids[name]) for name, shape in shapes.items()}

    def run(self) -> dict[int, TopTokens]:
        """Rounds every matrix, and returns the top tokens at each example's loss positions."""
        while True:
            try:
                self._engine.retry_on_oom(self._round_blocks)
                self._score_the_rest()
            except _NotFinite:
                if not self._engine.upcast():
                    raise MacftError("This model's outputs are not finite, so it cannot be calibrated.") from None
            else:
                return self._top_tokens

    def _round_blocks(self) -> None:
        num_blocks = self._base.spec.num_hidden_layers
        progress = tracked(range(num_blocks), num_blocks, "Rounding the layers")

        def round_block(index: int, moments_by_name: dict[str, InputMoments]) -> None:
            next(progress)
            self._round_block(index, moments_by_name)

        with self._engine.model_runner.probed(InputProbe(self._hessian_shapes, round_block)):
            self._score(self._steps.for_hessians)
        next(progress, None)  # This counts the last block as done.

    def _round_block(self, index: int, moments_by_name: dict[str, InputMoments]) -> None:
        for name, merged in merged_block(self._base, self._request.source.adapter, index):
            if name not in self._rounded.grids:
                continue
            moments = moments_by_name.pop(name, None) or self._no_moments(name)
            if not np.isfinite(moments.grams).all():
                raise _NotFinite
            has_grid = self._starts_from_original and self._rounded.grids[name].holding(merged.base[:1])
            original = self._request.base.weight(name) if has_grid else None
            host_memory.trim()  # What the pass and the last matrix have freed would otherwise count towards the peak.
            self._rounded.add(name, merged, original, moments)

    def _no_moments(self, name: str) -> InputMoments:
        """Stands in for the inputs of a layer that the model did not call."""
        shape = self._hessian_shapes[name]
        return InputMoments(np.zeros(shape, np.float32), np.zeros(shape[0], int))

    def _score_the_rest(self) -> None:
        examples = self._steps.examples
        indices = sorted(set(range(len(examples))) - set(self._steps.for_hessians))
        group_numbers = np.cumsum(examples.token_counts(indices)) // _GROUP_TOKENS
        groups = np.split(indices, np.flatnonzero(np.diff(group_numbers)) + 1)
        for group in tracked(groups, len(groups), "Running the tuned model"):
            self._engine.retry_on_oom(partial(self._score, group.tolist()))

    def _score(self, indices: list[int]) -> None:
        examples = self._steps.examples
        vocab_size = self._base.spec.vocab_size
        top_k = TopK(min(_TOP_TOKENS, vocab_size - 1), vocab_size)
        counts = target_counts(examples)
        for micro_batch, top in self._engine.top_tokens(examples, indices, top_k):
            if np.isnan(top.log_probs).any():
                raise _NotFinite
            ends = np.cumsum(counts[micro_batch])[:-1]
            for index, tokens, log_probs in zip(micro_batch, np.split(top.tokens, ends), np.split(top.log_probs, ends)):
                self._top_tokens[index] = TopTokens(tokens, log_probs)
