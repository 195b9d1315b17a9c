"""The output head: whole, or in slices of the vocabulary, which may be streamed."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace

import mlx.core as mx
import numpy as np

from macft.backends.devices import FastPath
from macft.backends.mlx import losses
from macft.backends.mlx.arrays import upload
from macft.backends.mlx.call import Arrays
from macft.backends.mlx.compiled import Compiled
from macft.backends.mlx.kernels.quantized_matmul import frozen_arrays, rows_of
from macft.backends.model_runner import LoadSpec
from macft.backends.streaming.reading import HEAD
from macft.backends.streaming.stream import Stream
from macft.backends.token_rows import head_row_grads
from macft.data.batching.batches import MicroBatch
from macft.data.batching.objectives import LogitScaling
from macft.models.weights.quantization import Weight


class Head:
    def __init__(self, load_spec: LoadSpec, stream: Stream) -> None:
        self._load_spec, self._stream, self._arrays = load_spec, stream, dict[str, mx.array]()
        self._form = losses.HeadForm(
            LogitScaling.of(load_spec.weights.architecture), None, load_spec.device.uses(FastPath.QUANTIZED_MATMUL)
        )
        is_needed = load_spec.has_lm_head and load_spec.placed.is_last
        for part, weight in load_spec.weights.lm_head(matrix=not stream.head_units).items() if is_needed else ():
            arrays, packing = frozen_arrays(part, weight, load_spec.device)
            self._arrays, self._form = self._arrays | arrays, replace(self._form, packing=packing or self._form.packing)
        mx.eval(self._arrays)
        self._tokens: tuple[int, ...] = ()

    def use_rows(self, tokens: tuple[int, ...], rows: mx.array) -> None:
        """They take the place of these tokens' own."""
        self._tokens, self._rows = tokens, rows.astype(getattr(mx, self._load_spec.device.dtype))
        if "weight" in self._arrays:
            self._arrays["weight"][list(tokens)] = self._rows
        mx.eval(self._arrays, self._rows)

    def row_grads(self, batch: MicroBatch, hidden: mx.array, *scores: mx.array) -> mx.array:
        hidden, scaling = (
            hidden.astype(mx.float32),
            LogitScaling.of(self._load_spec.weights.architecture, batch.temperature),
        )
        bias = self._arrays["bias"][list(self._tokens)] if "bias" in self._arrays else 0
        is_target = batch.targets[:, None] == np.array(self._tokens)
        return head_row_grads(
            mx, upload, scaling, hidden, hidden @ self._rows.astype(mx.float32).T + bias, is_target, *scores
        )

    def logits(self, hidden: mx.array) -> mx.array:
        if not self._stream.head_units:
            return losses.vocabulary_logits(self._form, self._arrays, hidden)
        pieces = []
        with closing(self._slices()) as slices:
            for _, arrays in slices:
                pieces.append(losses.vocabulary_logits(self._form, arrays, hidden))
                mx.eval(pieces[-1])
        return mx.concatenate(pieces, axis=1)

    def log_probabilities(
        self,
        hiddens: Sequence[mx.array],
        targets: Sequence[np.ndarray],
        chunk: int,
        compiled: Compiled,
        with_grads: bool,
        temperature: float,
        evaluate: Callable[..., object] = mx.eval,
    ) -> list[list[mx.array]]:
        """For each micro-batch: its targets' log-probabilities and, if asked, their gradients by the hidden states."""
        scaling = LogitScaling.of(self._load_spec.weights.architecture, temperature)
        chunks = [
            (number, hidden[start : start + chunk], upload(wanted[start : start + chunk]))
            for number, (hidden, wanted) in enumerate(zip(hiddens, targets))
            for start in range(0, len(wanted), chunk)
        ]
        sums = [list(losses.Sums.start(len(wanted))) for _, _, wanted in chunks]
        with closing(self._slices()) as slices:
            for first, arrays in slices:
                for place, (_, hidden, wanted) in enumerate(chunks):
                    shape = len(wanted), len(arrays["weight"]), not first
                    run = compiled.get(shape, losses.with_slice, replace(self._form, scaling=scaling), with_grads)
                    sums[place] = run(arrays, hidden, wanted - first, sums[place])
                    (mx.eval if self._stream.head_units else evaluate)(sums[place])
        results: list[list[list[mx.array]]] = [[] for _ in hiddens]
        for number, hidden, wanted in chunks:
            if self._load_spec.placed.head_slices:
                found = losses.from_sums(scaling, with_grads, losses.Sums(*sums.pop(0)))
            else:
                run = compiled.get(
                    len(wanted), losses.chunk_log_probabilities, replace(self._form, scaling=scaling), with_grads
                )
                found = run(self._arrays, hidden, wanted)
            evaluate(found)
            results[number].append(found)
        return [[mx.concatenate(list(parts)) for parts in zip(*found)] for found in results]

    def _slices(self) -> Generator[tuple[int, Arrays]]:
        """Each with its first token. What is computed from one must be evaluated before the next is asked for."""
        lent: Arrays = {}

        def lend(weights: dict[str, Weight], view: Callable[[np.ndarray], mx.array]) -> None:
            arrays, packing = frozen_arrays("weight", weights[HEAD], self._load_spec.device, view)
            lent.update(arrays)
            self._form = replace(self._form, packing=packing)

        for number, tokens in enumerate(self._load_spec.placed.head_slices):
            rows = slice(tokens.start, tokens.stop)
            bias = {"bias": self._arrays["bias"][rows]} if "bias" in self._arrays else {}
            if not self._stream.head_units:
                yield rows.start, rows_of(self._arrays, rows) | bias
                continue
            with self._stream.borrowed(self._stream.head_units[number], lend):
                own = [place for place, token in enumerate(self._tokens) if token in tokens]
                if own:
                    lent["weight"] = lent["weight"] + 0  # Not the buffer itself.
                    lent["weight"][[self._tokens[place] - rows.start for place in own]] = self._rows[own]
                yield rows.start, lent | bias
