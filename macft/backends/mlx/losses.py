"""The arithmetic of the LM head and of a classifier's head. Logits exist for only one chunk of positions at a time.

The LM head's gradient is written out by hand, so that it is computed while the chunk's logits are still there. The
task's own loss is a formula over the log-probabilities, and MLX differentiates that.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from macft.adapters.classifier_head import head_activation, head_layers
from macft.backends.mlx.arrays import Arrays, upload
from macft.backends.mlx.kernels.quantized_matmul import QuantizationFormat, dequantize, frozen_matmul, select_rows
from macft.backends.mlx.layers.encoders import ACTIVATIONS
from macft.backends.model import LogitOps
from macft.data.batching.objectives import Framework, LogitScaling, Totals
from macft.models.outputs import ModelOutput
from macft.models.spec import ModelSpec

FRAMEWORK = Framework(mx, upload, mx.stop_gradient)
_COLUMNS_IN_A_GROUP = 32


def _scatter_add(values: mx.array, columns: mx.array, updates: mx.array) -> mx.array:
    rows = mx.arange(len(values))[:, None]
    return values.at[rows, columns].add(updates)


def _top_columns(values: mx.array, count: int) -> mx.array:
    """Searches only the groups of columns that have the largest maxima, which must hold the largest values.

    Metal partitions by sorting, which for a whole vocabulary would take five more arrays of the logits' size.
    """
    rows, width = values.shape
    group_count = width // _COLUMNS_IN_A_GROUP
    if group_count <= count:
        return _partitioned_top(values, count)
    grouped_width = group_count * _COLUMNS_IN_A_GROUP
    maxima = values[:, :grouped_width].reshape(rows, group_count, _COLUMNS_IN_A_GROUP).max(2)
    first_columns = _partitioned_top(maxima, count) * _COLUMNS_IN_A_GROUP
    in_top_groups = (first_columns[:, :, None] + mx.arange(_COLUMNS_IN_A_GROUP)).reshape(rows, -1)
    in_no_group = mx.broadcast_to(mx.arange(grouped_width, width), (rows, width - grouped_width))
    candidates = mx.concatenate([in_top_groups, in_no_group], axis=1)
    best = _partitioned_top(mx.take_along_axis(values, candidates, axis=1), count)
    return mx.take_along_axis(candidates, best, axis=1)


def _partitioned_top(values: mx.array, count: int) -> mx.array:
    return mx.argpartition(values, -count, axis=1)[:, -count:].astype(mx.int32)


LOGIT_OPS = LogitOps(
    FRAMEWORK,
    to_float32=lambda values: values.astype(mx.float32),
    gather=partial(mx.take_along_axis, axis=1),
    scatter_add=_scatter_add,
    top_columns=_top_columns,
    exp=mx.exp,
    evaluate=mx.eval,
)


@dataclass(frozen=True)
class HeadConfig:
    """What a compiled function may take as constant about the LM head."""

    scaling: LogitScaling
    quantization: QuantizationFormat | None = None
    fused: bool = False
    """Whether a quantized head is multiplied by MLX's quantized kernel."""


def vocabulary_logits(config: HeadConfig, head: Arrays, hidden: mx.array) -> mx.array:
    """Maps `hidden`, (positions, hidden_size), to float32 logits, (positions, rows of `head`)."""
    logits = frozen_matmul(hidden, head, config.quantization, config.fused).astype(mx.float32)
    if "bias" in head:
        logits = logits + head["bias"]
    return scale_and_cap(config.scaling, logits)


def scale_and_cap(scaling: LogitScaling, logits: mx.array) -> mx.array:
    """Applies the model's logit scale and soft cap, to an array of any shape."""
    if scaling.logit_scale != 1:
        logits = logits * scaling.logit_scale
    cap = scaling.logit_cap
    if cap:
        logits = mx.tanh(logits / cap) * cap
    return logits


def score_targets(
    config: HeadConfig, with_grads: bool, head: Arrays, hidden: mx.array, targets: mx.array
) -> list[mx.array]:
    """Returns the fields of a `TargetScores` as a list, for `mx.compile`. Without grads, it has only `log_probs`.

    hidden: (positions, hidden_size).
    targets: (positions,).
    """
    logits = vocabulary_logits(config, head, hidden)
    target_logits = mx.take_along_axis(logits, targets[:, None], axis=1)[:, 0]
    if not with_grads:
        return [target_logits - mx.logsumexp(logits, axis=1)]

    probabilities = mx.softmax(logits, axis=1)
    logsumexp = logits.max(1) - mx.log(probabilities.max(1))  # This takes no second exponential of each logit.
    is_target = mx.arange(logits.shape[1]) == targets[:, None]
    logit_grads = _through_cap(config.scaling, is_target - probabilities, logits)
    hidden_grads = to_hidden(config, head, logit_grads.astype(hidden.dtype))
    return [target_logits - logsumexp, hidden_grads * config.scaling.logit_scale, logsumexp]


class OnlineSoftmax(NamedTuple):
    """Each position's softmax over the slices of the vocabulary so far.

    The target is kept apart from the other tokens: where it is nearly certain, a difference would lose its gradient.
    """

    max_logit: mx.array
    """(positions, 1)"""
    others_sum: mx.array
    """(positions, 1): the sum of `exp(logit - max_logit)` over the other tokens."""
    target_logit: mx.array
    """(positions, 1)"""
    others_rows: mx.array
    """(positions, hidden_size): the sum of the other tokens' rows of the head, weighted as in `others_sum`."""
    target_row: mx.array
    """(positions, hidden_size): the target's row of the head."""

    @staticmethod
    def start(num_positions: int) -> "OnlineSoftmax":
        zeros = mx.zeros((num_positions, 1))
        return OnlineSoftmax(mx.full((num_positions, 1), -mx.inf), zeros, zeros, zeros, zeros)


def add_vocabulary_slice(
    config: HeadConfig, with_grads: bool, head: Arrays, hidden: mx.array, targets: mx.array, fields: list[mx.array]
) -> list[mx.array]:
    """Takes the fields of an `OnlineSoftmax`, and returns them after one more slice of the head.

    hidden: (positions, hidden_size).
    targets: (positions,), counted from the slice's first token. Most lie outside it.
    """
    before = OnlineSoftmax(*fields)
    logits = vocabulary_logits(config, head, hidden)
    is_target = mx.arange(logits.shape[1]) == targets[:, None]
    max_logit = mx.maximum(before.max_logit, logits.max(1, keepdims=True))
    rescale = mx.exp(before.max_logit - max_logit)
    weights = mx.where(is_target, 0, mx.exp(logits - max_logit))
    others_sum = before.others_sum * rescale + weights.sum(1, keepdims=True)
    target_logit = before.target_logit + mx.where(is_target, logits, 0).sum(1, keepdims=True)
    if not with_grads:
        return [max_logit, others_sum, target_logit, before.others_rows, before.target_row]

    weights = _through_cap(config.scaling, weights, logits)
    others_rows = before.others_rows * rescale + to_hidden(config, head, weights.astype(hidden.dtype))
    nearest = select_rows(head, mx.clip(targets, 0, logits.shape[1] - 1))
    nearest_rows = dequantize(nearest, config.quantization, hidden.dtype) * nearest.get("row_scales", 1)
    target_row = mx.where(is_target.any(1, keepdims=True), nearest_rows, before.target_row)
    return [max_logit, others_sum, target_logit, others_rows, target_row]


def finish_softmax(scaling: LogitScaling, with_grads: bool, softmax: OnlineSoftmax) -> list[mx.array]:
    """Returns what `score_targets` does, once every slice has been added."""
    log_odds_against = mx.log(softmax.others_sum) + softmax.max_logit - softmax.target_logit
    log_probs = -mx.logaddexp(0, log_odds_against)[:, 0]
    if not with_grads:
        return [log_probs]

    target_weight = _through_cap(scaling, softmax.others_sum, softmax.target_logit)
    total = softmax.others_sum + mx.exp(softmax.target_logit - softmax.max_logit)
    hidden_grads = (target_weight * softmax.target_row - softmax.others_rows) / total
    return [log_probs, hidden_grads * scaling.logit_scale, softmax.target_logit[:, 0] - log_probs]


def classifier_logits(spec: ModelSpec, output: ModelOutput, tensors: Arrays, hidden: mx.array) -> mx.array:
    """Maps `hidden`, (positions, hidden_size), to (positions, labels), with the head's trained `tensors`."""

    def linear(x: mx.array, module: str) -> mx.array:
        return x @ tensors[f"{module}.weight"].T + tensors.get(f"{module}.bias", 0)

    head = head_layers(spec, output)
    x = hidden.astype(mx.float32)
    if head.dense:
        activation = ACTIVATIONS[head_activation(spec, head)]
        x = activation(linear(x, head.dense))
    if head.norm:
        weight = tensors[f"{head.norm}.weight"]
        bias = tensors.get(f"{head.norm}.bias")
        x = mx.fast.layer_norm(x, weight, bias, spec.config.norm_eps)
    return linear(x, head.output)


def totals_and_grads(
    loss: Callable[..., Totals], inputs: list[mx.array], scale: float = 1.0
) -> tuple[Totals, list[mx.array]]:
    """Returns `loss(*inputs)`, and the gradient of `scale` times its entry `loss` by each input."""

    def scaled_loss(arrays: list[mx.array]) -> tuple[mx.array, Totals]:
        totals = loss(*arrays)
        return totals["loss"] * scale, totals

    (_, totals), grads = mx.value_and_grad(scaled_loss)(inputs)
    return totals, grads


def _through_cap(scaling: LogitScaling, grads: mx.array, capped_logits: mx.array) -> mx.array:
    """Carries a gradient back through the soft cap, if there is one. The two arrays have the same shape."""
    if not scaling.logit_cap:
        return grads
    return grads * (1 - mx.square(capped_logits / scaling.logit_cap))


def to_hidden(config: HeadConfig, head: Arrays, logit_grads: mx.array) -> mx.array:
    """Carries a gradient back through the head's matrix, from (positions, its rows) to (positions, hidden_size)."""
    return frozen_matmul(logit_grads, head, config.quantization, config.fused, transpose=False)
