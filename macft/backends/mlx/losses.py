"""The heads and their losses. Logits over the vocabulary exist for one chunk of positions at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from macft.adapters.adapter import head_activation
from macft.backends.mlx.arrays import upload
from macft.backends.mlx.call import Arrays
from macft.backends.mlx.kernels.quantized_matmul import Packing, multiply, rows_of, unpacked
from macft.backends.mlx.layers.encoders import ACTIVATIONS
from macft.data.batching.objectives import Framework, LogitScaling, Totals
from macft.models.architecture import Architecture

FRAMEWORK = Framework(mx, upload, mx.stop_gradient)


@dataclass(frozen=True)
class HeadForm:
    """What a compiled function may take as fixed about the output head."""

    scaling: LogitScaling
    packing: Packing | None = None
    fused: bool = False


def vocabulary_logits(form: HeadForm, head: Arrays, hidden: mx.array) -> mx.array:
    logits = multiply(hidden, head, form.packing, form.fused).astype(mx.float32)
    return finished_logits(form.scaling, logits + head["bias"] if "bias" in head else logits)


def finished_logits(scaling: LogitScaling, logits: mx.array) -> mx.array:
    scale, cap = scaling.logit_scale, scaling.logit_cap
    logits = logits if scale == 1 else logits * scale
    return mx.tanh(logits / cap) * cap if cap else logits


def chunk_log_probabilities(
    form: HeadForm, with_grads: bool, head: Arrays, hidden: mx.array, targets: mx.array
) -> list[mx.array]:
    """The targets' log-probabilities and, if asked, each one's gradient by its hidden state and its log-sum."""
    logits = vocabulary_logits(form, head, hidden)
    own = mx.take_along_axis(logits, targets[:, None], axis=1)[:, 0]
    if not with_grads:
        return [own - mx.logsumexp(logits, axis=1)]
    probabilities = mx.softmax(logits, axis=1)
    logsumexp = logits.max(1) - mx.log(probabilities.max(1))  # With no second exponential of each logit.
    errors = (mx.arange(logits.shape[1]) == targets[:, None]) - probabilities
    if cap := form.scaling.logit_cap:
        errors = errors * (1 - mx.square(logits / cap))
    grads = multiply(errors.astype(hidden.dtype), head, form.packing, form.fused, transpose=False)
    return [own - logsumexp, grads * form.scaling.logit_scale, logsumexp]


class Sums(NamedTuple):
    """A softmax over the slices of the vocabulary so far, for each position.

    The target is kept apart: where it is nearly certain, its gradient would be lost in a difference.
    """

    top: mx.array
    others: mx.array
    """The sum of `exp(logit - top)` over the other tokens."""
    own: mx.array
    """The target's logit."""
    pull: mx.array
    """The other tokens' rows of the head, weighted as in `others`."""
    row: mx.array
    """The target's."""

    @staticmethod
    def start(count: int) -> "Sums":
        return Sums(mx.full((count, 1), -mx.inf), *[mx.zeros((count, 1))] * 4)


def with_slice(
    form: HeadForm, with_grads: bool, head: Arrays, hidden: mx.array, places: mx.array, before: list[mx.array]
) -> list[mx.array]:
    """The `Sums` after one more slice. `places` are the targets' within it."""
    sums, logits = Sums(*before), vocabulary_logits(form, head, hidden)
    is_target = mx.arange(logits.shape[1]) == places[:, None]
    top = mx.maximum(sums.top, logits.max(1, keepdims=True))
    shares, decay = mx.where(is_target, 0, mx.exp(logits - top)), mx.exp(sums.top - top)
    others = sums.others * decay + shares.sum(1, keepdims=True)
    own = sums.own + mx.where(is_target, logits, 0).sum(1, keepdims=True)
    if not with_grads:
        return [top, others, own, sums.pull, sums.row]
    if cap := form.scaling.logit_cap:
        shares = shares * (1 - mx.square(logits / cap))
    pull = sums.pull * decay + multiply(shares.astype(hidden.dtype), head, form.packing, form.fused, transpose=False)
    rows = rows_of(head, mx.clip(places, 0, logits.shape[1] - 1))
    row = unpacked(rows, form.packing, hidden.dtype) * rows.get("row_scales", 1)
    return [top, others, own, pull, mx.where(is_target.any(1, keepdims=True), row, sums.row)]


def from_sums(scaling: LogitScaling, with_grads: bool, sums: Sums) -> list[mx.array]:
    """What `chunk_log_probabilities` gives."""
    found = -mx.logaddexp(0, mx.log(sums.others) + sums.top - sums.own)[:, 0]
    if not with_grads:
        return [found]
    through_cap = 1 - mx.square(sums.own / cap) if (cap := scaling.logit_cap) else 1
    grads = (sums.others * through_cap * sums.row - sums.pull) / (sums.others + mx.exp(sums.own - sums.top))
    return [found, grads * scaling.logit_scale, sums.own[:, 0] - found]


def class_logits(architecture: Architecture, tensors: Arrays, hidden: mx.array) -> mx.array:
    def linear(x: mx.array, module: str) -> mx.array:
        return x @ tensors[f"{module}.weight"].T + tensors.get(f"{module}.bias", 0)

    x, head = hidden.astype(mx.float32), architecture.family.head
    if head.dense:
        x = ACTIVATIONS[head_activation(architecture)](linear(x, head.dense))
    if head.norm:
        x = mx.fast.layer_norm(
            x, tensors[f"{head.norm}.weight"], tensors.get(f"{head.norm}.bias"), architecture.config.norm_eps
        )
    return linear(x, head.output)


def with_gradient(
    loss: Callable[..., Totals], inputs: list[mx.array], scale: float = 1.0
) -> tuple[Totals, list[mx.array]]:
    """A loss's totals, and the gradient of `scale` times its `loss` by each input."""

    def with_totals(arrays: list[mx.array]) -> tuple[mx.array, Totals]:
        totals = loss(*arrays)
        return totals["loss"] * scale, totals

    (_, totals), gradients = mx.value_and_grad(with_totals)(inputs)
    return totals, gradients
