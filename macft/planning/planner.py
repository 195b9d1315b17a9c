"""Choosing the fastest settings that fit. Only `machine.*` is chosen, so what is learned never changes."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

from macft.backends.devices import Device, FastPath
from macft.backends.model_runner import RuntimeConfig
from macft.backends.placement import Placement, place
from macft.data.batching.batches import SMALL_BATCH_TOKENS, Batcher
from macft.data.batching.order import in_groups
from macft.planning.memory import MIB, BatchShape, Footprint, footprint, shape_of, without_holes
from macft.planning.workload import Workload
from macft.recipe import Machine

LEAST_TOKENS, LEAST_CHUNK = 64, 32
# Past these, a larger micro-batch or chunk is no faster.
MOST_TOKENS = {"cuda": 16384, "gpu": 4096, "mps": 4096, "cpu": 2048}
MOST_CHUNK = {"cuda": 2048, "gpu": 512, "mps": 512, "cpu": 256}
# What one more micro-batch costs, in tokens: reading or unpacking every weight, and launching every kernel.
_OVERHEAD_TOKENS = {"cuda": 512, "gpu": 64, "mps": 256, "cpu": 48}
# The same for reading every block twice.
_READING_TOKENS = {"cuda": 2048, "gpu": 512, "mps": 512, "cpu": 32}
# Compiling takes half a minute and saves a quarter of each step: two minutes of work on a fast GPU repay it.
_OPERATIONS_THAT_REPAY_COMPILING = 2e16
_USES_OF_SPARE_ROOM = ("graphs", "keeps_attention", "keeps_outputs", "queues", "reuses_heap")


@dataclass(frozen=True)
class Plan:
    work: Workload
    device: Device
    runtime: RuntimeConfig
    footprint: Footprint
    largest: list[int]
    """The examples of the micro-batch that needs the most memory."""
    shapes: tuple[BatchShape, ...]
    """Of the micro-batches that are the largest by some measure."""
    may_stream: bool = False
    """Whether more blocks may be streamed, should memory run out."""

    @property
    def fits(self) -> bool:
        return self.footprint.total <= self.device.budget

    @property
    def largest_tokens(self) -> int:
        return max(shape.tokens for shape in self.shapes)

    @property
    def placement(self) -> Placement:
        return place(self.work.architecture, self.device, self.runtime.stream, self.work.layers)


def batcher_for(work: Workload, device: Device) -> Batcher:
    return device.batcher(work.architecture, work.shift)


def asked_to_stream(machine: Machine, count: int) -> int:
    """How many of `count` blocks the recipe names. `auto` names none."""
    return count if machine.stream is True else 0 if machine.stream == "auto" else min(int(machine.stream), count)


def make_plan(work: Workload, device: Device, machine: Machine, group_tokens: int | None = None) -> Plan:
    """The fastest plan that fits, or else the leanest. Blocks are streamed only if asked, or if nothing else fits."""
    device, count = device.suited_to(work.architecture), len(work.layers)
    machine = machine.model_copy(update={"stream": False}) if work.whole_layers else machine
    splits = list(_splits(work, device, machine))
    asked = asked_to_stream(machine, count)
    if asked:
        options = _streamed(work, device, machine, splits, range(asked, asked + 1), group_tokens)
    else:
        options = _resident(work, device, machine, splits, group_tokens or 0)
    if machine.stream == "auto" and not any(plan.fits for _, plan in options):
        options += _streamed(work, device, machine, splits, range(1, count + 1), group_tokens)
    fitting = [(cost, plan) for cost, plan in options if plan.fits]
    plan = (
        min(fitting, key=lambda pair: pair[0])[1]
        if fitting
        else min((p for _, p in options), key=lambda p: p.footprint.total)
    )
    cache_bytes = buffer_cache_bytes(
        device, plan.footprint, plan.footprint.activations + plan.footprint.loss + 256 * MIB
    )
    trim_above = without_holes(plan.footprint) if device.counts_the_process else None
    runtime = replace(plan.runtime, cache_bytes=cache_bytes, trim_above=trim_above)
    return replace(plan, runtime=runtime, may_stream=machine.stream == "auto")


def buffer_cache_bytes(device: Device, planned: Footprint, wanted: int) -> int:
    """How much freed memory MLX may keep for reuse, where a step has use for `wanted`.

    On Metal, each array that misses the cache costs a new wired buffer. The cache needs no room of its own there, since
    MLX empties it at its memory limit, which lies below the budget.
    """
    if device.kind == "gpu":
        return wanted
    return max(0, min(wanted, device.budget - planned.total))


def leaner(runtime: RuntimeConfig, plan: Plan) -> RuntimeConfig | None:
    """The next settings to try when memory runs out after all."""
    tokens, layers = min(runtime.micro_batch_tokens, plan.largest_tokens), len(plan.work.own_trained_layers)
    longest = int(plan.work.examples.lengths.sum(axis=1).max())
    spent = [name for name in _USES_OF_SPARE_ROOM if getattr(runtime, name)]
    cache_bytes = runtime.cache_bytes // 2 if plan.device.kind == "gpu" else 0
    bare = replace(runtime, **dict.fromkeys(spent, False), cache_bytes=cache_bytes)
    if runtime.reuses_heap:
        bare = replace(bare, trim_above=without_holes(plan.footprint))
    halved = replace(bare, micro_batch_tokens=tokens // 2)
    ladder = [
        (bool(spent), bare),
        (plan.may_stream and 0 < runtime.stream < len(plan.work.layers), streaming_more(bare, plan.work.layers)),
        (runtime.group_tokens > tokens, replace(bare, group_tokens=runtime.group_tokens // 2)),
        (tokens // 2 >= max(longest, LEAST_TOKENS), halved),
        (runtime.recompute < layers, replace(bare, recompute=layers)),
        (runtime.loss_chunk > LEAST_CHUNK and plan.work.has_lm_head, replace(bare, loss_chunk=LEAST_CHUNK)),
        (plan.device.kind == "cuda" and not runtime.offload, replace(bare, offload=True)),
        (tokens > 1, halved if tokens > LEAST_TOKENS else replace(bare, micro_batch_tokens=1)),
        (
            plan.may_stream and not runtime.stream and len(plan.work.layers) > 2,
            streaming_more(bare, plan.work.layers),
        ),
    ]
    return next((option for applies, option in ladder if applies), None)


def streaming_more(runtime: RuntimeConfig, layers: range) -> RuntimeConfig:
    """At least three more, since two buffers take the place of two blocks."""
    return replace(runtime, stream=min(len(layers), runtime.stream + max(3, len(layers) // 4)))


Batches = list[tuple[BatchShape, list[int]]]
Options = list[tuple[float, Plan]]
"""Plans, each with its cost: the time that it takes, counted in tokens."""


@dataclass(frozen=True)
class _Split:
    """The simulated steps' micro-batches under one cap."""

    cap: int
    steps: list[Batches]
    counts: list[list[int]]
    """Each micro-batch's tokens, shared or not."""

    @property
    def batches(self) -> Batches:
        return [batch for step in self.steps for batch in step]

    def groups(self, group_tokens: int) -> list[list[int]]:
        """For each step, the distinct tokens in each of its groups."""
        sized = (([[shape.tokens] for shape, _ in step], counts) for step, counts in zip(self.steps, self.counts))
        return [[sum(size for (size,) in group) for group in in_groups(*pair, group_tokens)] for pair in sized]


def _splits(work: Workload, device: Device, machine: Machine) -> Iterator[_Split]:
    """Under each cap that is worth trying."""
    batcher, examples = batcher_for(work, device), work.examples
    cap = MOST_TOKENS[device.kind] if machine.micro_batch_tokens == "auto" else machine.micro_batch_tokens
    while True:
        steps = [batcher.split(examples, step, cap) for step in work.steps]
        shaped = [[(shape_of(batcher.arrange(examples, p), work.architecture, device), p) for p in s] for s in steps]
        yield (split := _Split(cap, shaped, [[sum(examples.token_counts(part)) for part in step] for step in steps]))
        shared = [shape.tokens for shape, part in split.batches if len(part) > 1]
        if machine.micro_batch_tokens != "auto" or not shared or cap <= LEAST_TOKENS:
            return
        cap = max(LEAST_TOKENS, 1 << (min(cap, max(shared)) - 1).bit_length() - 1)


def _resident(work: Workload, device: Device, machine: Machine, splits: list[_Split], group_tokens: int) -> Options:
    options: Options = []
    for split in splits:
        costing = _Costing(work, device, split, group_tokens)
        for runtime in _executions(work, device, machine, split.cap, split.batches[0][0].is_varlen):
            options.append(costing.option(runtime))
            if options[-1][1].fits:
                break
    return options


def _streamed(
    work: Workload, device: Device, machine: Machine, splits: list[_Split], counts: range, group_tokens: int | None
) -> Options:
    """For each way to split and group a step, as few streamed blocks as will do."""
    options: Options = []
    for split in splits:
        most = max(map(sum, split.counts))
        halves = [
            most * 3 // 4,
            *(most >> shift for shift in range(1, (most // min(map(min, split.counts))).bit_length())),
        ]
        executions = list(_executions(work, device, machine, split.cap, is_varlen=False))
        ends = {executions[0].recompute, executions[-1].recompute}
        for size in [most, *halves, 0] if group_tokens is None else [group_tokens]:
            costing = _Costing(work, device, split, size)
            for runtime in (runtime for runtime in executions if runtime.recompute in ends):
                options.append(costing.streaming_fewest(runtime, counts))
    return options


class _Costing:
    """The memory and the cost of one way to split a step and group its micro-batches."""

    def __init__(self, work: Workload, device: Device, split: _Split, group_tokens: int) -> None:
        self._work, self._device, self._group_tokens = work, device, group_tokens
        self._largest, steps = _not_dominated(split.batches), split.groups(group_tokens)
        ranks, at_once = (work.stage.ranks, work.stage.ranks - work.stage.rank) if work.stage else (1, 1)
        self._under_way = max(sum(groups[at : at + at_once]) for groups in steps for at in range(len(groups)))
        self._groups = sum(map(len, steps))
        # Each further rank waits for one group at the start of a step, and for one at its end.
        self._waiting = sum((ranks - 1) * max(groups) for groups in steps)
        self._tokens = sum(shape.tokens + _OVERHEAD_TOKENS[device.kind] for shape, _ in split.batches)

    def streaming_fewest(self, runtime: RuntimeConfig, counts: range) -> tuple[float, Plan]:
        """Or the most, if even that does not fit."""
        compiles = runtime.compile and self._device.backend == "mlx"

        def option(count: int) -> tuple[float, Plan]:
            return self.option(replace(runtime, stream=count, compile=compiles))

        leanest = option(counts[-1])
        return (
            option(counts[bisect_left(counts, True, key=lambda n: option(n)[1].fits)]) if leanest[1].fits else leanest
        )

    def option(self, runtime: RuntimeConfig) -> tuple[float, Plan]:
        work, device = self._work, self._device
        runtime = replace(runtime, group_tokens=self._group_tokens)
        if work.is_pipeline_parallel and device.backend == "torch":
            runtime = replace(runtime, compile=False, graphs=False)
        is_grouped = bool(self._group_tokens) or work.is_pipeline_parallel
        sized = [
            (footprint(work, device, runtime, shape, max(0, self._under_way - shape.tokens) * is_grouped), part)
            for shape, part in self._largest
        ]
        peak, part = max(sized, key=lambda pair: pair[0].total)
        plan = Plan(work, device, runtime, peak, part, tuple(shape for shape, _ in self._largest))
        slowdown = 1 + 0.5 * runtime.recompute / len(work.layers) + 0.1 * runtime.offload
        arithmetic = (self._tokens + self._waiting) * slowdown * (1 + 4 / runtime.loss_chunk)
        reading = self._groups * _READING_TOKENS[device.kind] * runtime.stream / len(work.layers)
        return max(arithmetic, reading) + 0.1 * reading, plan


def _executions(work: Workload, device: Device, machine: Machine, cap: int, is_varlen: bool) -> Iterator[RuntimeConfig]:
    """From the fastest to the leanest."""
    layers, is_cuda = len(work.own_trained_layers), device.kind == "cuda"
    repays = 4 * work.architecture.active_parameters * work.total_tokens > _OPERATIONS_THAT_REPAY_COMPILING
    compiles = device.kind == "gpu" or (is_cuda and repays) if machine.compile == "auto" else machine.compile
    compiles = compiles and device.uses(FastPath.COMPILED_BLOCK)
    counts = (
        [layers if machine.recompute is True else min(int(machine.recompute), layers)]
        if machine.recompute != "auto"
        else range(layers + 1)
    )
    most = MOST_CHUNK[device.kind]
    chunks = [most, most // 4, LEAST_CHUNK] if machine.loss_chunk == "auto" else [machine.loss_chunk]
    fastest = RuntimeConfig(cap, counts[0], chunks[0], is_cuda and machine.offload is True, compiles)
    may_record = is_varlen and machine.compile is not False and device.uses(FastPath.CUDA_GRAPHS)
    if may_record and work.architecture.is_dense_attention and not fastest.recompute and not fastest.offload:
        batcher = batcher_for(work, device)
        sizes = (batcher.arrange(work.examples, batcher.split(work.examples, step, cap)[0]).size for step in work.steps)
        if min(sizes) <= SMALL_BATCH_TOKENS:
            yield replace(fastest, graphs=True)
    for count in counts:
        for chunk in chunks[:2]:
            yield replace(fastest, recompute=count, loss_chunk=chunk)
    leanest = replace(fastest, recompute=counts[-1], loss_chunk=chunks[-1])
    yield leanest
    if is_cuda and machine.offload == "auto":
        yield from (replace(leanest, offload=True, loss_chunk=chunk) for chunk in chunks[1:] or chunks)


def _not_dominated(batches: Batches) -> Batches:
    """The largest micro-batch by each measure."""
    measures = ("tokens", "loss_positions", "key_slots", "scores", "tiles", "row_slots")
    largest = (max(batches, key=lambda batch: (getattr(batch[0], name), batch[0].tokens)) for name in measures)
    return list(dict(largest).items())
