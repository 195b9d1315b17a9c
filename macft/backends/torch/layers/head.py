"""The output head: whole, or in slices of the vocabulary, which may be streamed."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from macft.backends.model_runner import LoadSpec
from macft.backends.streaming.reading import HEAD
from macft.backends.streaming.stream import Stream
from macft.backends.token_rows import head_row_grads, within
from macft.backends.torch import library, losses
from macft.backends.torch.arrays import upload
from macft.backends.torch.layers.lora import Adapted
from macft.backends.torch.layers.rows import Call
from macft.data.batching.batches import MicroBatch
from macft.data.batching.objectives import LogitScaling
from macft.models.weights.quantization import Quantized


class Head:
    def __init__(self, load_spec: LoadSpec, stream: Stream) -> None:
        self._load_spec, self._stream, self._architecture = load_spec, stream, load_spec.weights.architecture
        self._layer = layer = Adapted(Call(0.0), getattr(torch, load_spec.device.dtype))
        self._lend = partial(library.lend, nn.ModuleDict({HEAD: layer}), load_spec.device)
        is_needed = load_spec.has_lm_head and load_spec.placed.is_last
        for part, weight in load_spec.weights.lm_head(matrix=not stream.head_units).items() if is_needed else ():
            for name, tensor in library.frozen_tensors(part, weight, load_spec.device).items():
                setattr(layer, name, tensor)
            if isinstance(weight, Quantized):
                layer.pack_as(weight.bits, weight.mode, has_kernel=False)
        if is_needed and not load_spec.placed.head_slices:  # Each chunk of the loss would unpack it twice.
            layer.weight, layer.scales, layer.biases, layer.row_scales = layer.frozen.dense(), None, None, None
        layer.to(load_spec.device.name)
        self.trained_rows: tuple[tuple[int, ...], Tensor | None] = (), None
        """Tokens, and the rows that take the place of theirs."""

    def logits(self, hidden: Tensor) -> Tensor:
        with closing(self._slices()) as slices:
            return torch.cat(
                [losses.vocabulary_logits(LogitScaling.of(self._architecture), head, hidden) for _, head in slices], 1
            )

    def log_probabilities(
        self, hiddens: Sequence[Tensor], targets: Sequence[Tensor], chunk: int, with_grads: bool, temperature: float
    ) -> list[losses.Scores]:
        """For each micro-batch: its targets' log-probabilities and, if asked, their gradients by the hidden states."""
        scaling, pairs = LogitScaling.of(self._architecture, temperature), list(zip(hiddens, targets))
        if not self._load_spec.placed.head_slices:
            ((_, head),) = self._slices()
            return [losses.target_log_probabilities(scaling, head, *pair, chunk, with_grads) for pair in pairs]
        sums = [losses.Sums(hidden, with_grads) for hidden in hiddens]
        with closing(self._slices()) as slices:
            for first, head in slices:
                for own, (hidden, wanted) in zip(sums, pairs):
                    for rows in (slice(start, start + chunk) for start in range(0, len(hidden), chunk)):
                        own.add(scaling, head, hidden, wanted[rows].long() - first, rows)
                del head
        return [own.results(scaling) for own in sums]

    def add_row_grads(
        self,
        batch: MicroBatch,
        loss_positions: Callable[[], Tensor],
        log_probs: Tensor,
        logsumexp: Tensor,
        pulls: Tensor,
    ) -> None:
        tokens, rows = self.trained_rows
        if rows is None or rows.grad is None:
            return
        hidden, scaling, bias = (
            loss_positions().float(),
            LogitScaling.of(self._architecture, batch.temperature),
            self._layer.bias,
        )
        products = hidden @ rows.to(self._layer.weight_dtype).float().T + (0 if bias is None else bias[list(tokens)])
        given = hidden, products, batch.targets[:, None] == np.array(tokens), log_probs, logsumexp, pulls
        rows.grad += head_row_grads(torch, partial(upload, device=rows.device), scaling, *given)

    def _with_trained_rows(self, matrix: Tensor, held: range) -> Tensor:
        """In place."""
        tokens, rows = self.trained_rows
        if rows is not None:
            places, held_places = (upload(indices, device=rows.device) for indices in within(tokens, held))
            matrix.index_copy_(0, held_places, rows.detach().index_select(0, places).to(matrix.dtype))
        return matrix

    def _slices(self) -> Generator[tuple[int, losses.HeadTensors]]:
        """Each with its first token."""
        layer = self._layer
        for number, tokens in enumerate(self._load_spec.placed.head_slices or [range(self._architecture.vocab_size)]):
            rows = slice(tokens.start, tokens.stop)
            bias = None if layer.bias is None else layer.bias[rows]
            if not self._stream.head_units:
                yield rows.start, (self._with_trained_rows(layer.frozen.part(rows).dense(), tokens), bias)
                continue
            with self._stream.borrowed(self._stream.head_units[number], self._lend):
                yield rows.start, (self._with_trained_rows(layer.frozen.dense(), tokens), bias)
