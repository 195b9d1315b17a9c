"""How long a run takes: its work, counted from shapes, at rates that were measured or published."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from macft.backends.placement import head_slice_bytes, matrix_bytes
from macft.backends.streaming.stream import expected_share, picks_experts
from macft.data.batching.batches import Arrangement
from macft.data.batching.layouts import Varlen
from macft.data.batching.order import in_groups
from macft.models.architecture import Architecture
from macft.planning.hardware import Hardware
from macft.planning.planner import Plan, batcher_for

# Of a training pass that recomputes nothing. The backward pass has as many products, and more of everything else.
_FORWARD_SHARE = 0.45
# Of a GPU's peak rate, as in the runs of other trainers that docs/large-models.md lists.
_SHARE_OF_PEAK = 0.45
# Unpacking a weight, or reading it from memory, costs a GPU about as much as multiplying this many tokens by it.
_TOKENS_FOR_A_WEIGHT = {"gpu": 16, "cuda": 256}


@dataclass(frozen=True)
class Rates:
    seconds: tuple[float, ...]
    """For one of each of `work_of`'s counts, forward and back."""
    disk: float = math.inf
    """Bytes a second."""
    is_measured: bool = True


def published_rates(hardware: Hardware) -> Rates:
    product = 4 / (_SHARE_OF_PEAK * hardware.teraflops * 1e12)
    seconds = _TOKENS_FOR_A_WEIGHT[hardware.device.kind] * product, product, product, 3.5 * product, 7 * product
    return Rates(seconds, hardware.disk_rate, is_measured=False)


def work_of(architecture: Architecture, arranged: Arrangement, has_lm_head: bool) -> np.ndarray:
    """A micro-batch's weights, and its products: with the blocks, the head, its own rows' keys and a prefix's."""
    tables = 1 if architecture.tied or architecture.family.is_encoder else 2
    head = architecture.vocab_size * architecture.hidden_size
    active = architecture.active_parameters - tables * head
    idle = architecture.parameters - architecture.active_parameters
    kinds = Counter(block.attention for block in architecture.blocks if block.attention)
    attention = np.zeros(2)
    for kind, count in kinds.items():
        attention += count * kind.heads * kind.head_dim * _pairs(arranged, kind.window, architecture.family.is_encoder)
    touched = active + idle * expected_share(architecture, arranged.size)
    return np.array([touched, arranged.size * active, len(arranged.loss_positions) * head * has_lm_head, *attention])


def _pairs(arranged: Arrangement, window: int | None, is_encoder: bool) -> np.ndarray:
    """Of queries and keys, with their padding: in whole rows, where a causal model skips half, and after a prefix."""
    if isinstance(layout := arranged.layout, Varlen):
        rows = [
            (1, *sizes) for sizes in zip(np.diff(layout.query_starts).tolist(), np.diff(layout.key_starts).tolist())
        ]
    else:
        rows = [(*group.queries.shape, group.keys.shape[1]) for group in layout.groups]
    pairs = np.zeros(2)
    for count, queries, keys in rows:
        seen = keys / 2 if queries == keys and not is_encoder else keys
        pairs[int(queries != keys)] += count * queries * min(seen, window or keys)
    return pairs


def run_seconds(plan: Plan, rates: Rates) -> float:
    """Of its steps and evaluations. A download and the first quantization come on top."""
    work, runtime, architecture = plan.work, plan.runtime, plan.work.architecture
    batcher, examples, count = batcher_for(work, plan.device), work.examples, architecture.num_layers
    trained = work.trained_layers / count
    recomputed = runtime.recompute / len(work.layers)
    blocks = _FORWARD_SHARE * (1 + recomputed) + (1 - _FORWARD_SHARE) * trained
    ranks = work.stage.ranks if work.stage else 1
    tokens, training, evaluating = 0, 0.0, 0.0
    for step in work.usual_steps:
        parts = batcher.split(examples, step, runtime.micro_batch_tokens)
        counts, stages = [sum(examples.token_counts(part)) for part in parts], []
        for group in in_groups(parts, counts, runtime.group_tokens):
            arranged = [batcher.arrange(examples, part) for part in group]
            seconds = (
                sum(work_of(architecture, one, work.has_lm_head) for one in arranged) * np.array(rates.seconds) / ranks
            )
            head, forward = seconds[2], _FORWARD_SHARE * (seconds.sum() - seconds[2])
            there, of_head, back = (size / rates.disk for size in _read_bytes(plan, sum(one.size for one in arranged)))
            stages.append(max(forward, there) + max(head, of_head) + max(forward * (blocks / _FORWARD_SHARE - 1), back))
            evaluating += max(forward, there) + max(head / 2, of_head)
        tokens, training = tokens + sum(counts), training + sum(stages) + (ranks - 1) * max(stages)
    return (training * work.total_tokens + evaluating * work.evaluated_tokens) / tokens


def _read_bytes(plan: Plan, tokens: int) -> tuple[float, float, float]:
    """For a group: going forward, for the head, and going back."""
    work, placement, architecture = plan.work, plan.placement, plan.work.architecture
    share = expected_share(architecture, tokens) if picks_experts(architecture, tokens) else 1
    sizes = {index: share * matrix_bytes(architecture, index, work.bits, plan.device) for index in placement.streamed}
    head = head_slice_bytes(architecture, placement, plan.device) * len(placement.head_slices)
    back = sum(size for index, size in sizes.items() if index in work.own_trained_layers)
    return sum(sizes.values()), head * (placement.streams_head and work.has_lm_head), back


def in_words(seconds: float) -> str:
    for unit, size in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.{int(seconds < 10 * size)}f} {unit}s"
    return f"{max(2, round(seconds))} seconds"
