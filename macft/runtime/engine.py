"""A loaded model with its batcher, kept inside its memory budget."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from macft.adapters.adapter import Adapter, Tensors
from macft.backends.choice import load_model_runner
from macft.backends.devices import Device, FastPath
from macft.backends.model_runner import BoundaryActivations, Goal, LoadSpec, RuntimeConfig
from macft.backends.placement import place
from macft.backends.process_group import ProcessGroup, SingleProcess, all_gather
from macft.backends.self_check.verdict import prove
from macft.data.batching.batches import Batcher, MicroBatch
from macft.data.batching.objectives import Objective
from macft.data.batching.order import in_groups, share_out
from macft.data.examples import Examples
from macft.errors import MacftError, first_line, listing
from macft.files import readable
from macft.models.embeddings import Embeddings
from macft.models.weights import quantized_cache
from macft.notices import notice, say
from macft.runtime.pipeline import Pipeline
from macft.tasks.task import Task

Result = TypeVar("Result")
_EXAMPLES_SORTED_AT_ONCE = 4096


class OutOfMemory(MacftError):
    pass


class _OverBudget(Exception):
    pass


class Engine:
    def __init__(
        self,
        load_spec: LoadSpec,
        runtime: RuntimeConfig,
        leaner: Callable[[RuntimeConfig], RuntimeConfig | None],
        group: ProcessGroup,
        *,
        spare_bytes: int = 0,
        scoring_tokens: int | None = None,
        kept_state: tuple[str, ...] = ("weights",),
    ) -> None:
        """`leaner` gives the settings to try after running out of memory, or None if there are no more."""
        self.device = load_spec.device
        self.architecture = load_spec.weights.architecture
        self.group = group
        self.is_pipeline_parallel = len(load_spec.placed.layers) < self.architecture.num_layers
        """Whether the ranks share out the blocks. If not, they share out the examples."""
        self.embeddings = Embeddings(load_spec.weights)
        self.between_batches: Callable[[], None] = lambda: None
        engine = weakref.proxy(self)  # A cycle would hold a dropped model until a garbage collection.
        self._load_spec = replace(load_spec, between_blocks=lambda: engine.between_batches())
        _cache_streamed_blocks(load_spec)
        self.backend = load_model_runner(self._load_spec)
        self._set_aside: dict[str, Tensors] = {}
        """The state while the model is loaded again, so that a failure there can still be followed by a save."""
        self.runtime, self._leaner = runtime, leaner
        self.backend.configure(runtime)
        self._peak = self.backend.peak_memory()
        self._scoring_tokens = scoring_tokens or runtime.micro_batch_tokens
        """The cap on a micro-batch with no gradient."""
        self.spare_bytes = spare_bytes
        """What the weights and all else that lasts leave of the budget, for generation's cache."""
        self._kept_state = kept_state
        """The parts of the backend's state that are in use."""

    @property
    def is_whole(self) -> bool:
        return self._load_spec.placed.is_whole

    def close(self) -> None:
        self.backend.close()

    def batcher(self, shift: int) -> Batcher:
        return self.device.batcher(self.architecture, shift)

    def use(self, adapter: Adapter) -> None:
        """Answers with another adapter of the same base from here on."""
        if adapter is not self._load_spec.adapter:
            self.backend.use(adapter)
            self._load_spec = replace(self._load_spec, adapter=adapter)

    @contextmanager
    def with_weights(self, tensors: Tensors, afterwards: Tensors | None = None) -> Iterator[None]:
        """Within the block, the adapter has these values. Given those to have `afterwards`, no copy is made."""
        afterwards = afterwards or self.backend.state("weights")
        self.backend.restore("weights", tensors)
        try:
            yield
        finally:
            self.backend.restore("weights", afterwards)

    def guarded(self, work: Callable[[], Result], shrink: Callable[[], bool] = lambda: False) -> Result:
        """Repeats the work with leaner settings for as long as it runs out of memory, on any rank that it needs.

        `shrink` is asked first, and says whether it has made the work itself smaller.
        """
        while True:
            cause = None
            try:
                result = work()
            except (_OverBudget, RuntimeError, MemoryError) as error:
                if not self._is_recoverable(error):
                    raise
                cause = first_line(error)[:100]
            # Out here, the failed attempt's arrays are no longer held by its traceback.
            if not (all_gather(self.group, bool(cause)).any() if self.is_pipeline_parallel else cause):
                return result
            if shrink():
                notice(f"Short of memory ({cause}). Repeating with fewer rows at a time; the result is the same.")
                self.backend.configure(self.runtime)  # Gives back what the allocator has kept.
                self.backend.peak_memory()
                continue
            self.backend.discard()
            lean = self._agreed(self._leaner(self.runtime) if cause else self.runtime)
            if lean is None:
                raise OutOfMemory(
                    f"Out of memory on {self.device.description if cause else 'another rank'} at the leanest settings"
                    f"{f' ({cause})' if cause else ''}. Close other programs or raise machine.memory; `macft plan` "
                    "shows what else would fit."
                )
            changes = [f"{key}={value}" for key, value in vars(lean).items() if value != getattr(self.runtime, key)]
            how = f" with {listing(changes)}" if changes else ""
            notice(f"Short of memory ({cause or 'on another rank'}). Repeating{how}; the result is the same.")
            if lean.stream != self.runtime.stream:
                self._load_again(prove(self.device, streams=True), lean)
            else:
                self.runtime = lean
                self.backend.configure(lean)
            self.backend.peak_memory()

    def upcast(self) -> bool:
        """After an overflow in float16, loads the model again in a dtype with more range. False if it has one."""
        device = self.device
        if device.activation_dtype != "float16":
            return False
        runtime = replace(self.runtime, graphs=False)
        if device.fallback_dtype:  # It takes no more memory than was planned.
            notice(
                f"This model's activations overflow float16, so it computes in {device.fallback_dtype} from here on."
            )
            device = replace(device, dtype=device.fallback_dtype)
            device = prove(device, compiles=runtime.compile, streams=runtime.stream > 0)
            runtime = replace(runtime, compile=runtime.compile and device.uses(FastPath.COMPILED_BLOCK))
        else:
            notice("This model's activations overflow float16, so they are held in float32 from here on.")
            device = replace(device, upcasts=True)
        self._load_again(device, runtime)
        return True

    def upcast_together(self) -> bool:
        """Whether any rank did. One may have widened before, in generating its own answers."""
        return bool(all_gather(self.group, self.upcast()).any())

    def in_range(self, work: Callable[[], np.ndarray]) -> np.ndarray:
        """Repeats the work if float16 overflowed in it. All ranks must get the same result from it."""
        result = work()
        return work() if not np.isfinite(result).all() and self.upcast_together() else result

    def watch(self) -> None:
        """Metal and the CPU refuse no allocation, so the peak is checked after each micro-batch."""
        peak = self.backend.peak_memory()
        if peak > self.device.budget:
            raise _OverBudget(f"a peak of {readable(peak)}, over the budget of {readable(self.device.budget)}")
        self._peak = max(self._peak, peak)
        self.between_batches()

    def take_peak(self, start_from: int = 0) -> int:
        peak, self._peak = max(self._peak, self.backend.peak_memory()), start_from
        return peak

    def my_part(self, examples: Examples, indices: Sequence[int]) -> list[int]:
        return self.parts_by_rank(examples, indices)[self.group.rank]

    def parts_by_rank(self, examples: Examples, indices: Sequence[int]) -> list[list[int]]:
        if self.is_pipeline_parallel:
            return share_out(indices, examples.token_counts(indices), 1) * self.group.size
        return share_out(indices, examples.token_counts(indices), self.group.size)

    def accumulate(
        self, examples: Examples, parts: list[list[int]], make: Callable[[list[int]], MicroBatch], loss_scale: float,
        frozen: Callable[[list[int]], BoundaryActivations | None] = lambda _: None,
    ) -> None:  # fmt: skip
        """Adds the gradient of these micro-batches. `frozen` may have what the frozen blocks give for one."""
        if not self.is_whole:
            groups = self._groups(examples, parts)
            self._pipeline().train([partial(_made, make, group) for group in groups], loss_scale)
            return
        for part in parts:
            self.backend.accumulate(make(part), loss_scale, frozen(part))
            self.watch()

    def gradient_norm(self) -> float:
        """Ranks that share out the examples also sum their gradients."""
        if not self.is_pipeline_parallel:
            return self.backend.gradient_norm(self.group)
        own = np.zeros(self.group.size, np.float32)
        own[self.group.rank] = self.backend.gradient_norm(SingleProcess())
        return float(np.linalg.norm(self.group.all_reduce(own).astype(float)))

    def state(self, part: str, *, copy: bool = True) -> Tensors:
        """Of the whole adapter. If the model is split, every rank must ask, and only the first is given it."""
        own = self._set_aside.get(part) or self.backend.state(part, copy=copy)
        if not self.is_pipeline_parallel:
            return own
        whole: Tensors = {}
        for name, like in self._load_spec.adapter.tensors.items():
            total = self.group.all_reduce(own.pop(name) if name in own else np.zeros(like.shape, np.float32))
            whole |= {} if self.group.rank else {name: total}
        return whole

    def results(self, task: Task, examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
        """The task's result for each example, computed by all ranks together. Those not in `indices` get zeros."""
        mine = self.my_part(examples, range(len(examples)) if indices is None else indices)

        def objective(part: list[int], size: int) -> Objective | None:
            return task.objective(examples, part, part, size) if task.shift else None

        def score() -> np.ndarray:
            found = np.zeros((len(examples), task.result_width), np.float32)
            for part, scores in self.outputs(examples, mine, task.shift, "score", objective):
                found[part] = task.results(examples, part, scores)
            return found

        return self.in_range(lambda: self.group.all_reduce(self.guarded(score))).astype(np.float64)

    def outputs(
        self, examples: Examples, indices: Sequence[int], shift: int, goal: Goal,
        objective: Callable[[list[int], int], Objective | None] = lambda *_: None,
    ) -> Iterator[tuple[list[int], np.ndarray]]:  # fmt: skip
        """Each micro-batch's examples, and its values at their loss positions. Training's bound their size.

        If the model is split, only the last rank gets any.
        """
        batcher, cap = self.batcher(shift), min(self._scoring_tokens, self.runtime.micro_batch_tokens)
        starts, counts = range(0, len(indices), _EXAMPLES_SORTED_AT_ONCE), {}
        parts = [p for at in starts for p in batcher.split(examples, indices[at : at + _EXAMPLES_SORTED_AT_ONCE], cap)]

        def make(part: list[int]) -> MicroBatch:
            arranged = batcher.arrange(examples, part)
            counts[part[0]] = arranged.loss_position_count
            return batcher.fill(arranged, self.embeddings, objective(part, len(arranged.loss_positions)))

        groups = self._groups(examples, parts)
        found = self._pipeline().results([partial(_made, make, group) for group in groups], goal)
        for results, group in zip(found, groups, strict=True):
            yield from ((part, values[: counts[part[0]]]) for part, values in zip(group, results))

    def training_batch(
        self, task: Task, examples: Examples, part: list[int], step: list[int], seed: int | None
    ) -> MicroBatch:
        batcher = self.batcher(task.shift)
        arranged = batcher.arrange(examples, part)
        return batcher.fill(
            arranged, self.embeddings, task.objective(examples, part, step, len(arranged.loss_positions)), seed
        )

    def _groups(self, examples: Examples, parts: list[list[int]]) -> list[list[list[int]]]:
        return in_groups(parts, [sum(examples.token_counts(part)) for part in parts], self.runtime.group_tokens)

    def _pipeline(self) -> Pipeline:
        return Pipeline(
            self.backend, self.group if self.is_pipeline_parallel else SingleProcess(), self.watch, self._is_recoverable
        )

    def _is_recoverable(self, error: Exception) -> bool:
        return isinstance(error, _OverBudget) or self.backend.is_out_of_memory(error)

    def _agreed(self, lean: RuntimeConfig | None) -> RuntimeConfig | None:
        """The parts of a split model must see the same micro-batches, in the same groups."""
        if not self.is_pipeline_parallel:
            return lean
        own = (lean.micro_batch_tokens, lean.group_tokens) if lean else (0, 0)
        tokens, in_group = all_gather(self.group, *own).min(axis=0).tolist()
        return replace(lean, micro_batch_tokens=tokens, group_tokens=in_group) if lean and tokens else None

    def _load_again(self, device: Device, runtime: RuntimeConfig) -> None:
        placement = place(self.architecture, device, runtime.stream, self._load_spec.placed.layers)
        load_spec = replace(self._load_spec, device=device, placement=placement)
        try:
            _cache_streamed_blocks(load_spec)
        except MacftError as error:
            # The loop saves after this, which for a split model would take the other ranks.
            raise error if self.is_pipeline_parallel else OutOfMemory(f"Out of memory. {error}") from None
        self._set_aside = {part: self.backend.state(part, copy=False) for part in self._kept_state}
        self.backend.close()
        self.device, self._load_spec, self.runtime, self.backend = (
            device,
            load_spec,
            runtime,
            load_model_runner(load_spec),
        )
        self.backend.configure(runtime)
        for part in self._kept_state:
            self.backend.restore(part, self._set_aside.pop(part))


def _made(make: Callable[[list[int]], MicroBatch], group: list[list[int]]) -> list[MicroBatch]:
    return list(map(make, group))


def _cache_streamed_blocks(load_spec: LoadSpec) -> None:
    if load_spec.weights.bits and (streamed := load_spec.placed.streamed):
        say(f"Preparing the quantized blocks to stream, in {quantized_cache.root()}. Each is quantized once.")
        for index in streamed:
            load_spec.weights.cache_on_disk(index)
