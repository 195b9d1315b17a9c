"""How long a run takes: its work, counted from shapes, at rates that were measured or published."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from macft.backends.placement import head_slice_bytes, matrix_bytes
from macft.backends.streaming.stream import expected_expert_fraction, reads_experts_on_demand
from macft.data.batching.batches import Arrangement
from macft.data.batching.layouts import Varlen
from macft.data.batching.order import group_micro_batches
from macft.data.examples import Examples
from macft.models.spec import ModelSpec
from macft.planning.hardware import Hardware
from macft.planning.planner import Plan, batcher_for

# The forward pass's share of the time, when nothing is recomputed. The backward pass has as many matmuls, since the
# weights are frozen, and more of everything else.
_FORWARD_SHARE = 0.45
# The share of a GPU's peak rate that published runs of other trainers reach.
_FLOPS_UTILIZATION = 0.45
# Dequantizing a weight, or reading it from memory, costs a GPU about as much as multiplying this many tokens by it.
_WEIGHT_READ_COST_IN_TOKENS = {"gpu": 16, "cuda": 256}


class Work(NamedTuple):
    """The five kinds of work in a micro-batch. The same fields hold the seconds for one unit of each."""

    weights: float
    """Weights that are read."""
    block_matmuls: float
    """Multiply-adds in the blocks' linear layers."""
    lm_head: float
    """Multiply-adds in the lm_head."""
    attention: float
    """Query-key pairs times the query size, within rows."""
    prefix_attention: float
    """The same, for rows that continue a shared prefix."""


@dataclass(frozen=True)
class Rates:
    seconds: Work
    """For one unit of each kind of work, forward and backward."""
    disk: float = math.inf
    """Bytes a second."""
    is_measured: bool = True


class _Phases(NamedTuple):
    """Seconds or bytes, for each phase of one group of micro-batches."""

    forward: float
    lm_head: float
    backward: float


class _SecondsPerToken(NamedTuple):
    training: float
    evaluation: float


def published_rates(hardware: Hardware) -> Rates:
    # A multiply-add is two operations, and is done once forward and once backward.
    multiply_add = 4 / (_FLOPS_UTILIZATION * hardware.teraflops * 1e12)
    seconds = Work(
        weights=_WEIGHT_READ_COST_IN_TOKENS[hardware.device.kind] * multiply_add,
        block_matmuls=multiply_add,
        lm_head=multiply_add,
        attention=3.5 * multiply_add,  # Attention has seven matmuls, where a linear layer has two.
        prefix_attention=7 * multiply_add,
    )
    return Rates(seconds, hardware.disk_rate, is_measured=False)


def count_work(spec: ModelSpec, arrangement: Arrangement, has_lm_head: bool) -> Work:
    embedding_parameters = spec.vocab_size * spec.hidden_size
    active_parameters = spec.active_parameters - embedding_parameters
    if not spec.config_ties_embeddings and not spec.family.is_encoder:  # The lm_head is counted apart.
        active_parameters -= embedding_parameters
    idle_expert_parameters = spec.parameters - spec.active_parameters
    weights = active_parameters + idle_expert_parameters * expected_expert_fraction(spec, arrangement.size)

    in_rows = 0.0
    after_prefix = 0.0
    attention_kinds = Counter(block.attention for block in spec.blocks if block.attention)
    for attention, block_count in attention_kinds.items():
        query_size = block_count * attention.heads * attention.head_dim
        for rows, queries, keys in _attention_shapes(arrangement):
            visible_keys: float = keys
            if queries == keys and not spec.family.is_encoder:  # The causal mask hides half.
                visible_keys = keys / 2
            work = query_size * rows * queries * min(visible_keys, attention.window or keys)
            if queries == keys:
                in_rows += work
            else:
                after_prefix += work

    lm_head = len(arrangement.loss_positions) * embedding_parameters if has_lm_head else 0
    return Work(weights, arrangement.size * active_parameters, lm_head, in_rows, after_prefix)


def _attention_shapes(arrangement: Arrangement) -> list[tuple[int, ...]]:
    """Returns (rows, queries, keys) for each call of attention, with its padding."""
    layout = arrangement.layout
    if isinstance(layout, Varlen):
        query_lengths = np.diff(layout.cu_seqlens_q).tolist()
        key_lengths = np.diff(layout.cu_seqlens_k).tolist()
        return [(1, queries, keys) for queries, keys in zip(query_lengths, key_lengths)]
    return [(*group.queries.shape, group.keys.shape[1]) for group in layout.groups]


def run_seconds(plan: Plan, rates: Rates) -> float:
    """Predicts the time of a run's steps and evaluations. A download and the first quantization come on top."""
    workload = plan.workload
    per_token = _seconds_per_token(plan, rates, workload.examples, workload.typical_steps)
    seconds = per_token.training * workload.total_tokens + per_token.evaluation * workload.evaluated_tokens
    validation = workload.validation
    if validation:
        per_token = _seconds_per_token(plan, rates, validation.examples, validation.typical_batches)
        seconds += per_token.evaluation * validation.tokens
    return seconds + _tower_seconds(plan, rates)


def _tower_seconds(plan: Plan, rates: Rates) -> float:
    """Predicts the vision tower's time on one rank, as if the cache had none of the features."""
    image_work = plan.workload.image_work
    if not image_work:
        return 0.0
    linear, attention = image_work.mean_multiply_adds()
    forward_and_backward = linear * rates.seconds.block_matmuls + attention * rates.seconds.attention
    forward = _FORWARD_SHARE * forward_and_backward
    if not image_work.is_trained:
        return forward * len(image_work.images) / image_work.ranks
    # In a step, an image goes forward for its features, and then forward and back with its blocks recomputed.
    in_steps = image_work.trained_images * (2 * forward + forward_and_backward)
    return (in_steps + image_work.evaluated_images * forward) / image_work.ranks


def _seconds_per_token(plan: Plan, rates: Rates, examples: Examples, steps: list[list[int]]) -> _SecondsPerToken:
    """Returns the mean over these steps' tokens, of which a shared one counts once for each example."""
    workload = plan.workload
    batcher = batcher_for(workload, plan.device)
    ranks = workload.stage.ranks if workload.stage else 1

    tokens = 0
    training_seconds = 0.0
    evaluation_seconds = 0.0
    for step in steps:
        micro_batches = batcher.split(examples, step, plan.runtime.micro_batch_tokens)
        token_counts = [sum(examples.token_counts(indices)) for indices in micro_batches]
        tokens += sum(token_counts)
        group_seconds = []
        for group in group_micro_batches(micro_batches, token_counts, plan.runtime.group_tokens):
            arrangements = [batcher.arrange(examples, indices) for indices in group]
            compute = _compute_seconds(plan, rates, arrangements, ranks)
            read_bytes = _streamed_bytes(plan, sum(arrangement.size for arrangement in arrangements))
            reads = _Phases(*(size / rates.disk for size in read_bytes))
            # Reads overlap with compute, so each phase takes the longer of the two.
            group_seconds.append(sum(max(pair) for pair in zip(compute, reads)))
            if workload.takes_first_pass(len(micro_batches)):
                group_seconds[-1] += max(compute.forward, reads.forward)
            evaluation_seconds += max(compute.forward, reads.forward) + max(compute.lm_head / 2, reads.lm_head)
        pipeline_bubble = (ranks - 1) * max(group_seconds)
        training_seconds += sum(group_seconds) + pipeline_bubble
    return _SecondsPerToken(training_seconds / tokens, evaluation_seconds / tokens)


def _compute_seconds(plan: Plan, rates: Rates, arrangements: list[Arrangement], ranks: int) -> _Phases:
    workload = plan.workload
    spec = workload.spec
    counts = [count_work(spec, arrangement, workload.has_lm_head) for arrangement in arrangements]
    seconds = Work(*(np.sum(counts, axis=0) * rates.seconds / ranks))
    in_blocks = sum(seconds) - seconds.lm_head

    forward = _FORWARD_SHARE * in_blocks
    recomputed_share = plan.runtime.recompute / len(workload.layers)
    trained_share = workload.trained_layer_count / spec.num_hidden_layers
    backward = forward * recomputed_share + (1 - _FORWARD_SHARE) * in_blocks * trained_share
    return _Phases(forward, seconds.lm_head, backward)


def _streamed_bytes(plan: Plan, tokens: int) -> _Phases:
    """Counts what a group of this many tokens reads from disk."""
    workload = plan.workload
    spec = workload.spec
    placement = plan.placement
    # For a few tokens, only the experts that they are routed to are read.
    share = expected_expert_fraction(spec, tokens) if reads_experts_on_demand(spec, tokens) else 1
    forward = 0.0
    backward = 0.0
    for layer in placement.streamed:
        size = share * matrix_bytes(spec, layer, workload.bits, plan.device)
        forward += size
        if layer in workload.local_trained_layers:
            backward += size
    lm_head = 0
    if placement.streams_head and workload.has_lm_head:
        lm_head = head_slice_bytes(spec, placement, plan.device) * len(placement.head_slices)
    return _Phases(forward, lm_head, backward)


def format_duration(seconds: float) -> str:
    """Says a duration in the largest unit of which it has at least two."""
    for unit, unit_seconds in (("day", 86400), ("hour", 3600), ("minute", 60)):
        count = seconds / unit_seconds
        if count >= 10:
            return f"{count:,.0f} {unit}s"
        if count >= 2:
            return f"{count:.1f} {unit}s"
    return f"{max(2, round(seconds))} seconds"
