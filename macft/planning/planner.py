"""Choosing the fastest settings that fit. Only `machine.*` is chosen, so what is learned never changes.

The planner splits the run's heaviest steps into micro-batches under several token limits. For each split it finds the
fastest `RuntimeConfig` whose predicted peak fits the budget, and then it takes the candidate with the lowest cost.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from macft.backends.devices import Device, FastPath
from macft.backends.memory_model import BatchShape
from macft.backends.placement import Placement, place
from macft.backends.registry import backend_of
from macft.backends.runtime_config import RuntimeConfig
from macft.data.batching.batches import SMALL_BATCH_TOKENS, Batcher
from macft.data.batching.order import group_micro_batches
from macft.planning.memory import MIB, Footprint, batch_shape, footprint, without_fragmentation
from macft.planning.workload import Workload
from macft.recipe import Machine

MIN_MICRO_BATCH_TOKENS = 64
MIN_LOSS_CHUNK = 32
# By `Device.kind`, where "gpu" is Metal. Past these, a larger micro-batch or loss chunk is no faster, unless
# long examples share a prefix in it.
MAX_MICRO_BATCH_TOKENS = {"cuda": 16384, "gpu": 4096, "mps": 4096, "cpu": 2048}
MAX_LOSS_CHUNK = {"cuda": 2048, "gpu": 512, "mps": 512, "cpu": 256}

# Costs are times, in units of one token's forward and backward pass.
# Each micro-batch reads or dequantizes every weight, and launches every kernel.
_COST_OF_A_MICRO_BATCH = {"cuda": 512, "gpu": 64, "mps": 256, "cpu": 48}
# Each group of micro-batches reads every streamed block twice.
_COST_OF_STREAMING_ALL_BLOCKS = {"cuda": 2048, "gpu": 512, "mps": 512, "cpu": 32}
# Each loss chunk reads the lm_head.
_COST_OF_A_LOSS_CHUNK = 4
_SLOWDOWN_OF_RECOMPUTING_ALL_BLOCKS = 0.5
_SLOWDOWN_OF_OFFLOADING = 0.1
_SLOWDOWN_OF_A_SECOND_FORWARD_PASS = 0.55
# A micro-batch may be this many times the usual limit, where it spares a step that second pass.
_MAX_WHOLE_STEP_FACTOR = 8
_SHARE_OF_READS_NOT_OVERLAPPED = 0.1

# Compiling takes half a minute and saves a quarter of each step: two minutes of work on a fast GPU repay it.
_FLOPS_THAT_REPAY_COMPILING = 2e16
# With frozen weights there is one matmul forward and one backward, each of two operations for a parameter.
_FLOPS_PER_PARAMETER_AND_TOKEN = 4
_BUFFER_CACHE_MARGIN = 256 * MIB


@dataclass(frozen=True)
class Plan:
    """The settings chosen for a workload on a device, and the peak memory that they are predicted to take."""

    workload: Workload
    device: Device
    runtime: RuntimeConfig
    footprint: Footprint
    largest_batch: list[int]
    """The example indices of the micro-batch that needs the most memory."""
    shapes: tuple[BatchShape, ...]
    """The micro-batches that could set the peak: the one with most tokens, the one with most loss positions, etc."""
    may_stream: bool = False
    """Whether more blocks may be streamed, should memory run out."""

    @property
    def fits(self) -> bool:
        return self.footprint.total <= self.device.budget

    @property
    def headroom(self) -> int:
        """The bytes of the budget that the plan leaves unused."""
        return self.device.budget - self.footprint.total

    @property
    def largest_tokens(self) -> int:
        """The most distinct tokens in any planned micro-batch."""
        return max(shape.tokens for shape in self.shapes)

    @property
    def placement(self) -> Placement:
        return place(self.workload.spec, self.device, self.runtime.stream, self.workload.layers)


class _Candidate(NamedTuple):
    plan: Plan
    cost: float


class _SimulatedBatch(NamedTuple):
    shape: BatchShape
    indices: list[int]
    """The examples in it."""
    unshared_tokens: int
    """Its tokens before shared prefixes are merged."""


@dataclass(frozen=True)
class _Split:
    """The heaviest steps, split into micro-batches of at most `max_tokens`."""

    max_tokens: int
    steps: list[list[_SimulatedBatch]]

    @property
    def batches(self) -> list[_SimulatedBatch]:
        return [batch for step in self.steps for batch in step]

    def group_sizes(self, group_tokens: int) -> list[list[int]]:
        """Returns, for each step, the distinct tokens in each group of micro-batches that pass a block together."""
        sizes = []
        for step in self.steps:
            tokens = [[batch.shape.tokens] for batch in step]
            groups = group_micro_batches(tokens, [batch.unshared_tokens for batch in step], group_tokens)
            sizes.append([sum(size for (size,) in group) for group in groups])
        return sizes


def make_plan(workload: Workload, device: Device, machine: Machine, group_tokens: int | None = None) -> Plan:
    """Returns the fastest plan that fits, or else the one with the lowest peak.

    Blocks are streamed only if asked, or if nothing else fits. `group_tokens` fixes that setting, for ranks that
    must agree on it.
    """
    device = device.suited_to(workload.spec)
    if workload.fully_trained_layers:
        machine = machine.model_copy(update={"stream": False})
    layer_count = len(workload.layers)
    splits = list(_splits_to_try(workload, device, machine))

    requested = requested_stream_count(machine, layer_count)
    if requested:
        candidates = _streaming_candidates(
            workload, device, machine, splits, range(requested, requested + 1), group_tokens
        )
    else:
        candidates = _resident_candidates(workload, device, machine, splits, group_tokens or 0)
    if machine.stream == "auto" and not any(candidate.plan.fits for candidate in candidates):
        candidates += _streaming_candidates(workload, device, machine, splits, range(1, layer_count + 1), group_tokens)

    fitting = [candidate for candidate in candidates if candidate.plan.fits]
    if fitting:
        plan = min(fitting, key=lambda candidate: candidate.cost).plan
    else:
        plan = min(candidates, key=lambda candidate: candidate.plan.footprint.total).plan

    cache_bytes = buffer_cache_bytes(device, plan.footprint, plan.footprint.temporary + _BUFFER_CACHE_MARGIN)
    runtime = replace(plan.runtime, cache_bytes=cache_bytes)
    if device.peak_is_resident_size:
        runtime = replace(runtime, malloc_trim_above=without_fragmentation(plan.footprint, device))
    return replace(plan, runtime=runtime, may_stream=machine.stream == "auto")


def batcher_for(workload: Workload, device: Device) -> Batcher:
    return device.batcher(workload.spec, workload.shift)


def requested_stream_count(machine: Machine, layer_count: int) -> int:
    """Returns how many blocks `machine.stream` asks to stream. `auto` asks for none."""
    if machine.stream == "auto":
        return 0
    if machine.stream is True:
        return layer_count
    return min(int(machine.stream), layer_count)


def buffer_cache_bytes(device: Device, planned: Footprint, wanted: int) -> int:
    """Returns the limit on MLX's cache of freed buffers: `wanted` bytes, or as many of them as there is room for.

    On Metal, each array that misses the cache costs a new wired buffer. The cache needs no room of its own there, since
    MLX empties it at its memory limit, which lies below the budget.
    """
    if device.kind == "gpu":
        return wanted
    return max(0, min(wanted, device.budget - planned.total))


def _splits_to_try(workload: Workload, device: Device, machine: Machine) -> Iterator[_Split]:
    """Splits the steps under each token limit that is worth trying, from the largest down."""
    if machine.micro_batch_tokens != "auto":
        yield _split_steps(workload, device, machine.micro_batch_tokens)
        return
    max_tokens = MAX_MICRO_BATCH_TOKENS[device.kind]
    whole_step = max(sum(workload.examples.token_counts(step)) for step in workload.steps)
    can_spare_a_pass = workload.couples_examples and not workload.takes_first_pass(1)
    if can_spare_a_pass and max_tokens < whole_step <= _MAX_WHOLE_STEP_FACTOR * max_tokens:
        yield _split_steps(workload, device, whole_step)
    for higher_limit in batcher_for(workload, device).higher_limits(workload.examples, workload.steps, max_tokens):
        yield _split_steps(workload, device, higher_limit)
    while True:
        split = _split_steps(workload, device, max_tokens)
        yield split
        # A lower limit changes only the micro-batches that hold several examples.
        divisible_sizes = [batch.shape.tokens for batch in split.batches if len(batch.indices) > 1]
        if not divisible_sizes or max_tokens <= MIN_MICRO_BATCH_TOKENS:
            return
        largest = min(max_tokens, max(divisible_sizes))
        max_tokens = max(MIN_MICRO_BATCH_TOKENS, _power_of_two_below(largest))


def _power_of_two_below(number: int) -> int:
    return 2 ** ((number - 1).bit_length() - 1)


def _split_steps(workload: Workload, device: Device, max_tokens: int) -> _Split:
    batcher = batcher_for(workload, device)
    examples = workload.examples
    steps = []
    for step in workload.steps:
        batches = []
        for indices in batcher.split(examples, step, max_tokens):
            shape = batch_shape(batcher.arrange(examples, indices), workload.spec, device)
            batches.append(_SimulatedBatch(shape, indices, sum(examples.token_counts(indices))))
        steps.append(batches)
    return _Split(max_tokens, steps)


def _resident_candidates(
    workload: Workload, device: Device, machine: Machine, splits: list[_Split], group_tokens: int
) -> list[_Candidate]:
    """Returns candidates with every block in memory: for each split, ever leaner ones until one fits."""
    candidates = []
    for split in splits:
        estimator = _Estimator(workload, device, split, group_tokens)
        is_varlen = split.batches[0].shape.is_varlen
        for runtime in _runtime_configs(workload, device, machine, split.max_tokens, is_varlen):
            candidate = estimator.candidate(runtime)
            candidates.append(candidate)
            if candidate.plan.fits:
                break
    return candidates


def _streaming_candidates(
    workload: Workload,
    device: Device,
    machine: Machine,
    splits: list[_Split],
    stream_counts: range,
    group_tokens: int | None,
) -> list[_Candidate]:
    """Returns, for each way to split a step and group its micro-batches, candidates that stream the fewest blocks."""
    candidates = []
    for split in splits:
        runtimes = list(_runtime_configs(workload, device, machine, split.max_tokens, is_varlen=False))
        # To keep the search short, only the least and the most recomputation are tried.
        extremes = {runtimes[0].recompute, runtimes[-1].recompute}
        runtimes = [runtime for runtime in runtimes if runtime.recompute in extremes]
        group_sizes = _group_sizes_to_try(split) if group_tokens is None else [group_tokens]
        for group_size in group_sizes:
            estimator = _Estimator(workload, device, split, group_size)
            candidates += [estimator.with_fewest_streamed(runtime, stream_counts) for runtime in runtimes]
    return candidates


def _group_sizes_to_try(split: _Split) -> list[int]:
    """Returns the values of `group_tokens` to try.

    They are a whole step's tokens, three quarters of that, its halvings down to one micro-batch, and 0 for no grouping.
    """
    whole_step = max(sum(batch.unshared_tokens for batch in step) for step in split.steps)
    smallest_batch = min(batch.unshared_tokens for batch in split.batches)
    halvings = range(1, (whole_step // smallest_batch).bit_length())
    return [whole_step, whole_step * 3 // 4, *(whole_step >> count for count in halvings), 0]


class _Estimator:
    """Predicts the memory and the cost of any settings, for one way to split a step and group its micro-batches."""

    def __init__(self, workload: Workload, device: Device, split: _Split, group_tokens: int) -> None:
        self._workload = workload
        self._device = device
        self._group_tokens = group_tokens
        self._largest_batches = _largest_by_each_measure(split.batches)

        # A pipeline's stage holds one group for itself, and one for each stage after it.
        stage = workload.stage
        ranks = stage.ranks if stage else 1
        groups_in_flight = ranks - stage.rank if stage else 1

        self._tokens_in_flight = 0
        self._group_count = 0
        self._cost = 0.0
        for step in split.steps:
            step_cost = sum(batch.shape.tokens + _COST_OF_A_MICRO_BATCH[device.kind] for batch in step)
            self._cost += step_cost
            if workload.takes_first_pass(len(step)):
                self._cost += _SLOWDOWN_OF_A_SECOND_FORWARD_PASS * step_cost
        for group_sizes in split.group_sizes(group_tokens):
            for start in range(len(group_sizes)):
                in_flight = sum(group_sizes[start : start + groups_in_flight])
                self._tokens_in_flight = max(self._tokens_in_flight, in_flight)
            self._group_count += len(group_sizes)
            # The pipeline's bubble: each further rank waits for one group.
            self._cost += (ranks - 1) * max(group_sizes)

    def with_fewest_streamed(self, runtime: RuntimeConfig, stream_counts: range) -> _Candidate:
        """Returns the candidate that streams the fewest blocks and fits, or else the one that streams the most."""
        if not backend_of(self._device).compiles_partial_models:
            runtime = replace(runtime, compile=False)

        def streaming(count: int) -> _Candidate:
            return self.candidate(replace(runtime, stream=count))

        leanest = streaming(stream_counts[-1])
        if not leanest.plan.fits:
            return leanest
        first_that_fits = bisect_left(stream_counts, True, key=lambda count: streaming(count).plan.fits)
        return streaming(stream_counts[first_that_fits])

    def candidate(self, runtime: RuntimeConfig) -> _Candidate:
        workload = self._workload
        runtime = replace(runtime, group_tokens=self._group_tokens)
        if workload.is_pipeline_parallel and not backend_of(self._device).compiles_partial_models:
            runtime = replace(runtime, compile=False, cuda_graphs=False)

        footprints = {shape: self._footprint(runtime, shape) for shape in self._largest_batches}
        worst = max(footprints, key=lambda shape: footprints[shape].total)
        plan = Plan(workload, self._device, runtime, footprints[worst], self._largest_batches[worst], tuple(footprints))
        return _Candidate(plan, self._cost_of(runtime))

    def _footprint(self, runtime: RuntimeConfig, shape: BatchShape) -> Footprint:
        other_tokens = 0
        if self._group_tokens or self._workload.is_pipeline_parallel:
            other_tokens = max(0, self._tokens_in_flight - shape.tokens)
        return footprint(self._workload, self._device, runtime, shape, other_tokens)

    def _cost_of(self, runtime: RuntimeConfig) -> float:
        layer_count = len(self._workload.layers)
        slowdown = 1 + _SLOWDOWN_OF_RECOMPUTING_ALL_BLOCKS * runtime.recompute / layer_count
        if runtime.offload:
            slowdown += _SLOWDOWN_OF_OFFLOADING
        compute = self._cost * slowdown * (1 + _COST_OF_A_LOSS_CHUNK / runtime.loss_chunk)
        reads = self._group_count * _COST_OF_STREAMING_ALL_BLOCKS[self._device.kind] * runtime.stream / layer_count
        return max(compute, reads) + _SHARE_OF_READS_NOT_OVERLAPPED * reads


def _runtime_configs(
    workload: Workload, device: Device, machine: Machine, max_tokens: int, is_varlen: bool
) -> Iterator[RuntimeConfig]:
    """Yields the settings that `machine.*` allows, from the fastest to the leanest."""
    recompute_counts = _recompute_counts(workload, machine)
    if machine.loss_chunk == "auto":
        largest_chunk = MAX_LOSS_CHUNK[device.kind]
        loss_chunks = [largest_chunk, largest_chunk // 4, MIN_LOSS_CHUNK]
    else:
        loss_chunks = [machine.loss_chunk]
    can_offload = device.kind == "cuda"
    fastest = RuntimeConfig(
        micro_batch_tokens=max_tokens,
        recompute=recompute_counts[0],
        loss_chunk=loss_chunks[0],
        offload=can_offload and machine.offload is True,
        compile=_should_compile(workload, device, machine),
    )

    if is_varlen and machine.compile is not False and _cuda_graphs_help(workload, device, fastest):
        yield replace(fastest, cuda_graphs=True)
    for recompute in recompute_counts:
        for loss_chunk in loss_chunks[:2]:
            yield replace(fastest, recompute=recompute, loss_chunk=loss_chunk)
    leanest = replace(fastest, recompute=recompute_counts[-1], loss_chunk=loss_chunks[-1])
    yield leanest
    if can_offload and machine.offload == "auto":
        for loss_chunk in loss_chunks[-2:]:
            yield replace(leanest, offload=True, loss_chunk=loss_chunk)


def _recompute_counts(workload: Workload, machine: Machine) -> list[int]:
    """Returns the values of `RuntimeConfig.recompute` to try, from the fastest to the leanest."""
    trained_layers = len(workload.local_trained_layers)
    if machine.recompute == "auto":
        return list(range(trained_layers + 1))
    if machine.recompute is True:
        return [trained_layers]
    return [min(int(machine.recompute), trained_layers)]


def _should_compile(workload: Workload, device: Device, machine: Machine) -> bool:
    if not device.uses(FastPath.COMPILED_BLOCK):
        return False
    if device.kind == "cuda" and not workload.spec.is_dense_attention:
        # torch leaves such blocks uncompiled, so the plan must not count on the memory that compiling saves.
        return False
    if machine.compile != "auto":
        return machine.compile
    if device.kind == "cuda":
        flops = _FLOPS_PER_PARAMETER_AND_TOKEN * workload.spec.active_parameters * workload.total_tokens
        return flops > _FLOPS_THAT_REPAY_COMPILING
    return device.kind == "gpu"


def _cuda_graphs_help(workload: Workload, device: Device, runtime: RuntimeConfig) -> bool:
    """Tells whether CUDA graphs can be recorded with these settings, and some micro-batch is small enough to gain."""
    if not device.uses(FastPath.CUDA_GRAPHS) or not workload.spec.is_dense_attention:
        return False
    if runtime.recompute or runtime.offload:
        return False
    batcher = batcher_for(workload, device)
    for step in workload.steps:
        first_batch = batcher.split(workload.examples, step, runtime.micro_batch_tokens)[0]
        if batcher.arrange(workload.examples, first_batch).size <= SMALL_BATCH_TOKENS:
            return True
    return False


def _largest_by_each_measure(batches: list[_SimulatedBatch]) -> dict[BatchShape, list[int]]:
    """Returns the few micro-batches among which the peak is looked for, each with its example indices."""
    largest = {}
    for measure in ("tokens", "loss_positions", "key_slots", "scores", "tiles", "row_slots", "image_tokens"):
        sizes = [(getattr(batch.shape, measure), batch.shape.tokens) for batch in batches]
        batch = batches[sizes.index(max(sizes))]
        largest[batch.shape] = batch.indices
    return largest
