"""The LM head on torch."""

from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from macft.backends.devices import FastPath
from macft.backends.load_spec import LoadSpec
from macft.backends.model import LmHead, TargetScores
from macft.backends.streaming.reading import HEAD
from macft.backends.streaming.stream import WeightStream
from macft.backends.token_rows import lm_head_row_grads, match_rows_in_slice
from macft.backends.torch import blocks, losses
from macft.backends.torch.arrays import upload
from macft.backends.torch.forward_context import ForwardContext
from macft.backends.torch.kernels.matmul import multiply
from macft.backends.torch.layers.lora import LoraLayer
from macft.backends.torch.losses import HeadTensors
from macft.data.batching.batches import MicroBatch
from macft.data.batching.objectives import LogitScaling, TokenLoss
from macft.models.weights.quantization import Quantized, Weight


class TorchLmHead(LmHead[Tensor, HeadTensors]):
    """Holds the head's frozen matrix. The trained rows of any new tokens are written into it before each use."""

    def __init__(self, load_spec: LoadSpec, stream: WeightStream) -> None:
        super().__init__(load_spec, stream)
        self.ops = losses.logit_ops(torch.device(load_spec.device.name))
        self._new_tokens: tuple[int, ...] = ()
        self._trained_rows: Tensor | None = None

        layer = LoraLayer(ForwardContext(dropout=0.0), getattr(torch, load_spec.device.dtype))
        for part, weight in self._resident_weights().items():
            for name, tensor in blocks.frozen_tensors(part, weight, load_spec.device).items():
                setattr(layer, name, tensor)
            if isinstance(weight, Quantized):
                layer.set_quantization(weight.bits, weight.mode, has_kernel=False)
        if self._is_needed and not self.is_sliced:
            # It is dequantized once and kept. If it stayed packed, each chunk of the loss would dequantize it twice.
            layer.weight = layer.frozen.dense()
            layer.scales = None
            layer.biases = None
            layer.row_scales = None
        self._layer = layer.to(load_spec.device.name)

    def set_trained_rows(self, new_tokens: tuple[int, ...], rows: Tensor | None) -> None:
        """Has the parameter `rows`, (new tokens, hidden_size), take the place of these tokens' frozen rows."""
        self._new_tokens = new_tokens
        self._trained_rows = rows

    def logits(self, hidden: Tensor) -> Tensor:
        scaling = self.scaling()
        with closing(self.slices()) as slices:
            return torch.cat([losses.vocabulary_logits(scaling, head, hidden) for _, head in slices], dim=1)

    def slice_logits(self, head: HeadTensors, hidden: Tensor, scaling: LogitScaling) -> Tensor:
        return losses.vocabulary_logits(scaling, head, hidden)

    def slice_hidden_grads(self, head: HeadTensors, hidden: Tensor, logit_grads: Tensor) -> Tensor:
        return multiply(logit_grads.to(hidden.dtype), head.weight.T)

    def score_targets(
        self,
        hiddens: Sequence[Tensor],
        targets: Sequence[Tensor],
        chunk_size: int,
        with_grads: bool,
        temperature: float,
    ) -> list[TargetScores[Tensor]]:
        """Scores several micro-batches, `chunk_size` positions at a time.

        hiddens: for each micro-batch, (positions, hidden_size).
        targets: for each micro-batch, (positions,).
        """
        scaling = self.scaling(temperature)
        if not self.is_sliced:
            ((_, head),) = self.slices()
            is_fused = self._load_spec.device.uses(FastPath.TRITON_LOSS)
            score_targets = losses.fused_score_targets if is_fused else losses.score_targets
            return [
                score_targets(scaling, head, hidden, batch_targets, chunk_size, with_grads)
                for hidden, batch_targets in zip(hiddens, targets)
            ]

        softmaxes = [losses.OnlineSoftmax(scaling, hidden, with_grads) for hidden in hiddens]
        with closing(self.slices()) as slices:
            for first_token, head in slices:
                for softmax, batch_targets in zip(softmaxes, targets):
                    for start in range(0, len(batch_targets), chunk_size):
                        chunk = slice(start, start + chunk_size)
                        softmax.add_slice(head, chunk, batch_targets[chunk].long() - first_token)
                del head  # Before the next slice is dequantized.
        return [softmax.finish() for softmax in softmaxes]

    def add_row_grads(
        self, batch: MicroBatch, hidden: Tensor, scores: TargetScores[Tensor], log_prob_grads: Tensor
    ) -> None:
        """Adds to the gradient of the trained rows.

        hidden: (positions, hidden_size).
        log_prob_grads: (positions,), the loss's gradient with respect to each target's log-probability.
        """
        rows = self._trained_rows
        if rows is None or rows.grad is None:
            return
        hidden = hidden.float()
        raw_logits = hidden @ rows.to(self._layer.weight_dtype).float().T
        if self._layer.bias is not None:
            raw_logits = raw_logits + self._layer.bias[list(self._new_tokens)]
        assert isinstance(batch.objective, TokenLoss)
        scaling = self.scaling(batch.temperature)
        framework = losses.framework(rows.device)
        rows.grad += lm_head_row_grads(
            framework, scaling, hidden, raw_logits, batch.objective, self._new_tokens, scores, log_prob_grads
        )

    def _resident_slice(self, token_ids: range) -> HeadTensors:
        matrix = self._layer.frozen.select(slice(token_ids.start, token_ids.stop))
        return self._complete_slice(matrix.dense(), token_ids)

    def _attach_streamed(self, weights: dict[str, Weight], view: Callable[[np.ndarray], Tensor]) -> None:
        blocks.attach_streamed_matrix(self._layer, self._load_spec.device, weights[HEAD], view)

    def _streamed_slice(self, token_ids: range) -> HeadTensors:
        return self._complete_slice(self._layer.frozen.dense(), token_ids)

    def _complete_slice(self, weight: Tensor, token_ids: range) -> HeadTensors:
        """Writes the trained rows into `weight`, (these tokens, hidden_size), and adds the tokens' bias."""
        rows = self._trained_rows
        if rows is not None:
            matches = match_rows_in_slice(token_ids, self._new_tokens)
            rows_in_slice = rows.detach().index_select(0, upload(matches.in_adapter, rows.device))
            weight.index_copy_(0, upload(matches.in_table, rows.device), rows_in_slice.to(weight.dtype))
        bias = self._layer.bias
        if bias is not None:
            bias = bias[token_ids.start : token_ids.stop]
        return HeadTensors(weight, bias)
