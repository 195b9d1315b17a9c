"""The engine, which runs examples through a loaded model and keeps it inside its memory budget."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Final, NamedTuple, TypeVar

import numpy as np

from macft.adapters.adapter import Adapter, Tensors
from macft.backends.choice import load_model_runner
from macft.backends.devices import Device, FastPath
from macft.backends.load_spec import LoadSpec
from macft.backends.model_runner import BoundaryActivations, ForwardMode, ModelRunner
from macft.backends.optimizer import OptimizerStep
from macft.backends.placement import place
from macft.backends.process_group import ProcessGroup, SingleProcess, all_gather
from macft.backends.registry import backend_of
from macft.backends.runtime_config import RuntimeConfig
from macft.backends.self_check.runner import self_checked
from macft.data.batching.batches import Batcher, MicroBatch
from macft.data.batching.objectives import Objective, TopK, TopTokens
from macft.data.batching.order import group_micro_batches
from macft.data.batching.ranks import assign_to_ranks
from macft.data.examples import Examples
from macft.errors import MacftError, first_line, listing
from macft.files import readable
from macft.models.embeddings import Embeddings
from macft.models.weights import quantized_cache
from macft.notices import notice, say
from macft.runtime.frozen_layer_cache import FrozenLayerCache
from macft.runtime.pipeline import BuildGroup, Pipeline
from macft.tasks.task import StepBatch, Task

T = TypeVar("T")
_ObjectiveOf = Callable[[list[int], int], Objective | None]
"""Takes a micro-batch's examples and its padded number of loss positions."""
_MAX_CAUSE_LENGTH = 100  # An allocator's message can run to a paragraph.


class OutOfMemory(MacftError):
    """The work does not fit, and no setting is left that would use less memory."""


class _OverBudget(Exception):
    """The peak passed the budget, although no allocation failed."""


@dataclass(frozen=True)
class LocalBatch:
    """The share of one optimizer step that this rank computes."""

    step_batch: StepBatch
    """The whole step, of all ranks."""
    indices: list[int]
    """This rank's examples. Their loss is weighted over the whole step."""
    dropout_seed: int | None = None
    """None turns dropout off."""


class _PrefetchKey(NamedTuple):
    """What tells one training micro-batch from another."""

    step_indices: list[int]
    indices: list[int]
    dropout_seed: int | None


class Engine:
    """A loaded model that takes whole lists of examples.

    It splits them into micro-batches, and runs those on this rank or through a pipeline of ranks. When memory runs
    out, it repeats the work with leaner settings. When float16 overflows, it loads the model again in a wider dtype.
    So `device`, `runtime` and `model_runner` may differ after any call, and only the engine changes them.

    `runtime` is the `RuntimeConfig`: the settings that trade speed for memory. Leaner ones need less memory.
    """

    def __init__(
        self,
        load_spec: LoadSpec,
        runtime: RuntimeConfig,
        leaner: Callable[[RuntimeConfig], RuntimeConfig | None],
        process_group: ProcessGroup,
        *,
        free_bytes: int = 0,
        max_eval_tokens: int | None = None,
        may_raise_token_limit: bool = False,
        kept_state: tuple[str, ...] = ("weights",),
        frozen_layer_cache: FrozenLayerCache | None = None,
        check_interrupt: Callable[[], None] = lambda: None,
    ) -> None:
        """Loads the model.

        leaner: returns the settings to try after running out of memory, or None if none are left.
        free_bytes: what the weights and the optimizer leave of the budget, for generation's KV cache.
        max_eval_tokens: a limit for micro-batches that need no gradient, beside `runtime.micro_batch_tokens`.
        may_raise_token_limit: whether those may be larger, to share a long prefix, until memory has run out.
        kept_state: the `state_dict` parts, such as `weights` or `exp_avg`, to carry over if the model is loaded again.
        frozen_layer_cache: the cache to use for as long as `runtime.caches_frozen_outputs` is set.
        check_interrupt: raises to stop the work. It is called after each micro-batch and before each streamed layer.
        """
        self.spec: Final = load_spec.weights.spec
        self.is_pipeline_parallel: Final = len(load_spec.resolved_placement.layers) < self.spec.num_hidden_layers
        """Whether the ranks divide the layers among them. If not, they divide the examples."""
        self.free_bytes: Final = free_bytes
        self._embeddings = Embeddings(load_spec.weights)
        self._process_group = process_group
        self._leaner = leaner
        self._max_eval_tokens = max_eval_tokens or runtime.micro_batch_tokens
        self._may_raise_token_limit = may_raise_token_limit
        self._kept_state = kept_state
        self._frozen_layer_cache = frozen_layer_cache
        self._check_interrupt = check_interrupt
        self._prefetched: tuple[_PrefetchKey, MicroBatch] | None = None
        self._state_during_reload: dict[str, Tensors] = {}
        """It is held here so that a run can still be saved if the model fails to load again."""

        self._load_spec = replace(load_spec, between_blocks=check_interrupt)
        _cache_streamed_blocks(load_spec)
        self._model_runner = load_model_runner(self._load_spec)
        self._configure(runtime)
        self._initial_runtime: RuntimeConfig | None = runtime
        """None once the model has been loaded again, since it may not suit the new placement or dtype."""
        self._peak_memory = self._model_runner.peak_memory()

    @property
    def device(self) -> Device:
        return self._load_spec.device

    @property
    def runtime(self) -> RuntimeConfig:
        return self._runtime

    @property
    def model_runner(self) -> ModelRunner:
        return self._model_runner

    @property
    def embeddings(self) -> Embeddings:
        return self._embeddings

    @property
    def process_group(self) -> ProcessGroup:
        return self._process_group

    @property
    def holds_whole_model(self) -> bool:
        """Whether every layer is in this process's memory, with none streamed or on another rank."""
        return self._load_spec.resolved_placement.is_fully_resident

    def leave_process_group(self) -> None:
        """Goes on alone, once the other ranks of a data-parallel run have finished."""
        assert not self.is_pipeline_parallel
        self._process_group = SingleProcess()

    def close(self) -> None:
        """Frees the model."""
        self._model_runner.close()

    # The adapter's weights and the optimizer's state.

    def use_adapter(self, adapter: Adapter) -> None:
        """Switches to another adapter of the same base model."""
        if adapter is not self._load_spec.adapter:
            self._model_runner.set_adapter(adapter)
            self._load_spec = replace(self._load_spec, adapter=adapter)

    @contextmanager
    def with_weights(self, tensors: Tensors, afterwards: Tensors | None = None) -> Iterator[None]:
        """Gives the adapter these weights within a `with` block, and then restores those that it had.

        A caller that already holds those passes them as `afterwards`, which avoids copying them from the device.
        """
        afterwards = afterwards or self._model_runner.state_dict("weights")
        self.load_state_dict("weights", tensors)
        try:
            yield
        finally:
            self.load_state_dict("weights", afterwards)

    def state_dict(self, part: str, *, copy: bool = True) -> Tensors:
        """Returns one part of the whole adapter's state: `weights`, `gradient`, `exp_avg` or `exp_avg_sq`.

        With pipeline parallelism every rank must call this, and only the first gets the tensors.
        """
        local_state = self._state_during_reload.get(part) or self._model_runner.state_dict(part, copy=copy)
        if not self.is_pipeline_parallel:
            return local_state
        gathered: Tensors = {}
        for name, initial in self._load_spec.adapter.tensors.items():
            # One stage has each tensor, and the others add zeros.
            local = local_state.pop(name) if name in local_state else np.zeros(initial.shape, np.float32)
            tensor = self._process_group.all_reduce(local)
            if self._process_group.rank == 0:
                gathered[name] = tensor
        return gathered

    def load_state_dict(self, part: str, tensors: Tensors) -> None:
        """Sets the adapter's weights, or one of Adam's moments."""
        self._model_runner.load_state_dict(part, tensors)

    # Batching.

    def batcher(self, shift: int) -> Batcher:
        return self.device.batcher(self.spec, shift)

    def local_indices(self, examples: Examples, indices: Sequence[int]) -> list[int]:
        """Returns those of the examples that this rank computes."""
        return self.indices_by_rank(examples, indices)[self._process_group.rank]

    def indices_by_rank(self, examples: Examples, indices: Sequence[int]) -> list[list[int]]:
        """Divides the examples among the ranks, evenly by work. Each stage of a pipeline gets all of them."""
        shares_prefixes = not self.spec.family.is_encoder
        if self.is_pipeline_parallel:
            return assign_to_ranks(examples, indices, 1, shares_prefixes) * self._process_group.size
        return assign_to_ranks(examples, indices, self._process_group.size, shares_prefixes)

    def _group_for_streaming(self, examples: Examples, micro_batches: list[list[int]]) -> list[list[list[int]]]:
        """Groups the micro-batches that go through each layer together, and so share one read of its weights."""
        token_counts = [sum(examples.token_counts(indices)) for indices in micro_batches]
        return group_micro_batches(micro_batches, token_counts, self._runtime.group_tokens)

    def _pipeline(self) -> Pipeline:
        """Returns what runs groups of micro-batches. Without pipeline parallelism, this rank is its only stage."""
        stages = self._process_group if self.is_pipeline_parallel else SingleProcess()
        return Pipeline(self._model_runner, stages, self.check_budget_and_interrupt, self._is_out_of_memory)

    # Training.

    @property
    def prefetches_next_step(self) -> bool:
        """Whether the device works through a queue, which leaves the host time to prepare the next step."""
        return self.device.kind in ("cuda", "mps")

    def compute_gradient(
        self, batch: LocalBatch, loss_scale: float = 1.0, next_batch: LocalBatch | None = None
    ) -> dict[str, float]:
        """Computes the batch's gradient, times `loss_scale`, and returns this rank's loss and the task's other totals.

        The gradient must be clear at the start, since recovery from out-of-memory clears it and begins again.
        The first micro-batch of `next_batch` is built while the device is still busy with this one.
        """

        def attempt() -> dict[str, float]:
            self._forward_and_backward(batch, loss_scale)
            if next_batch:
                self._prefetch(next_batch)
            return self._model_runner.loss_totals()

        return self.retry_on_oom(attempt)

    def gradient_norm(self) -> float:
        """Returns the norm of the whole gradient. Data-parallel ranks first sum their gradients."""
        if not self.is_pipeline_parallel:
            return self._model_runner.gradient_norm(self._process_group)
        stage_norms = np.zeros(self._process_group.size, np.float32)
        stage_norms[self._process_group.rank] = self._model_runner.gradient_norm(SingleProcess())
        stage_norms = self._process_group.all_reduce(stage_norms)
        return float(np.linalg.norm(stage_norms.astype(float)))

    def optimizer_step(self, update: OptimizerStep) -> None:
        """Takes an optimizer step, and clears the gradient."""
        self._model_runner.optimizer_step(update)

    def zero_grad(self) -> None:
        self._model_runner.zero_grad()

    def _forward_and_backward(self, batch: LocalBatch, loss_scale: float) -> None:
        micro_batches = self._split(batch)
        build = partial(self._training_micro_batch, batch)
        if self.holds_whole_model:
            for indices in micro_batches:
                self._model_runner.forward_backward(
                    build(indices), loss_scale, self._cached_activations(batch, indices)
                )
                self.check_budget_and_interrupt()
        else:
            groups = self._group_for_streaming(batch.step_batch.examples, micro_batches)
            self._pipeline().train(_built_lazily(groups, build), loss_scale)

    def _split(self, batch: LocalBatch) -> list[list[int]]:
        """Returns the examples of each micro-batch."""
        batcher = self.batcher(batch.step_batch.task.shift)
        return batcher.split(batch.step_batch.examples, batch.indices, self._runtime.micro_batch_tokens)

    def _training_micro_batch(self, batch: LocalBatch, indices: list[int]) -> MicroBatch:
        """Builds the micro-batch of these examples, with the task's objective, unless it has been prefetched."""
        step = batch.step_batch
        if self._prefetched:
            key, micro_batch = self._prefetched
            self._prefetched = None
            if key == _PrefetchKey(step.indices, indices, batch.dropout_seed):
                return micro_batch
        batcher = self.batcher(step.task.shift)
        arrangement = batcher.arrange(step.examples, indices)
        objective = step.task.objective(step.examples, indices, step.indices, len(arrangement.loss_positions))
        return batcher.fill(arrangement, self.embeddings, objective, batch.dropout_seed)

    def _prefetch(self, batch: LocalBatch) -> None:
        micro_batches = self._split(batch)
        if micro_batches:
            indices = micro_batches[0]
            key = _PrefetchKey(batch.step_batch.indices, indices, batch.dropout_seed)
            self._prefetched = (key, self._training_micro_batch(batch, indices))

    def _cached_activations(self, batch: LocalBatch, indices: list[int]) -> BoundaryActivations | None:
        """Returns the frozen layers' output for a micro-batch, if the settings have it cached."""
        if self._frozen_layer_cache is None:
            return None
        if not self._runtime.caches_frozen_outputs:
            self._frozen_layer_cache.clear()
            return None
        batcher = self.batcher(batch.step_batch.task.shift)
        max_tokens = self._runtime.micro_batch_tokens
        return self._frozen_layer_cache.get(indices, self._model_runner, batcher, self.embeddings, max_tokens)

    # Forward passes without a gradient.

    def results(self, task: Task, examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
        """Returns the task's results, (examples, task.result_width), which all ranks compute together.

        The examples that are not in `indices` get zeros.
        """
        if indices is None:
            indices = range(len(examples))
        local_indices = self.local_indices(examples, indices)

        def local_results() -> np.ndarray:
            results = np.zeros((len(examples), task.result_width), np.float32)
            for batch_indices, outputs in self.task_outputs(task, examples, local_indices):
                results[batch_indices] = task.results(examples, batch_indices, outputs)
            return results

        def all_results() -> np.ndarray:
            return self._process_group.all_reduce(self.retry_on_oom(local_results))

        return self.retry_on_overflow(all_results).astype(np.float64)

    def task_outputs(
        self, task: Task, examples: Examples, indices: Sequence[int]
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yields each micro-batch's examples, and its targets' log-probabilities or its classifier's logits.

        Consume it within `retry_on_oom`. In a pipeline, only the last stage yields anything.
        """

        def objective_of(micro_batch: list[int], padded_size: int) -> Objective | None:
            if not task.has_lm_head:
                return None
            return task.objective(examples, micro_batch, micro_batch, padded_size)

        return self._forward(examples, indices, task.shift, "score", objective_of)

    def top_tokens(
        self, examples: Examples, indices: Sequence[int], top_k: TopK
    ) -> Iterator[tuple[list[int], TopTokens]]:
        """Yields each micro-batch's examples, and the model's likeliest tokens at their loss positions.

        Consume it within `retry_on_oom`. In a pipeline, only the last stage yields anything.
        """
        for batch_indices, outputs in self._forward(examples, indices, 1, "score", lambda *_: top_k):
            yield batch_indices, top_k.unpack(outputs)

    def hidden_states(self, examples: Examples, indices: Sequence[int]) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yields each micro-batch's examples, and the last hidden states of its masked tokens: (tokens, hidden_size).

        Consume it within `retry_on_oom`. In a pipeline, only the last stage yields anything.
        """
        return self._forward(examples, indices, 0, "hidden", lambda *_: None)

    def _forward(
        self, examples: Examples, indices: Sequence[int], shift: int, mode: ForwardMode, objective_of: _ObjectiveOf
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yields each micro-batch's examples, and its outputs at the loss positions."""
        batcher = self.batcher(shift)
        max_tokens = min(self._max_eval_tokens, self._runtime.micro_batch_tokens)
        may_raise_limit = self._may_raise_token_limit and self._runtime == self._initial_runtime
        micro_batches = batcher.split_data_set(examples, indices, max_tokens, may_raise_limit)
        unpadded_lengths: dict[int, int] = {}  # By each micro-batch's first example.

        def build(batch_indices: list[int]) -> MicroBatch:
            arrangement = batcher.arrange(examples, batch_indices)
            unpadded_lengths[batch_indices[0]] = arrangement.loss_position_count
            objective = objective_of(batch_indices, len(arrangement.loss_positions))
            return batcher.fill(arrangement, self.embeddings, objective)

        groups = self._group_for_streaming(examples, micro_batches)
        outputs_by_group = self._pipeline().results(_built_lazily(groups, build), mode)
        # `strict` also runs the pipeline to its end, where it raises any error that it has held back.
        for group_outputs, group in zip(outputs_by_group, groups, strict=True):
            for batch_indices, outputs in zip(group, group_outputs):
                yield batch_indices, outputs[: unpadded_lengths[batch_indices[0]]]

    # Memory, and recovery from running out of it.

    def check_budget_and_interrupt(self) -> None:
        """Checks the peak against the budget, since Metal and the CPU refuse no allocation, and checks for Ctrl-C."""
        peak = self._model_runner.peak_memory()
        budget = self.device.budget
        if peak > budget:
            raise _OverBudget(f"a peak of {readable(peak)}, over the budget of {readable(budget)}")
        self._peak_memory = max(self._peak_memory, peak)
        self._check_interrupt()

    def take_peak_memory(self, start_from: int = 0) -> int:
        """Returns the peak in bytes since the last call. The next call returns at least `start_from`."""
        peak = max(self._peak_memory, self._model_runner.peak_memory())
        self._peak_memory = start_from
        return peak

    def release_memory(self) -> None:
        """Keeps the framework's cache of freed buffers from growing in a long-lived process."""
        self._model_runner.release_memory()

    def restore_initial_runtime(self) -> None:
        """Undoes the leaner settings that running out of memory forced, unless the model had to be loaded again."""
        if self._initial_runtime is not None and self._initial_runtime != self._runtime:
            self._configure(self._initial_runtime)

    def retry_on_oom(self, work: Callable[[], T], shrink: Callable[[], bool] = lambda: False) -> T:
        """Repeats the work with leaner settings until it fits, on every rank that it needs.

        `shrink` is tried first, and returns whether it has made the work itself smaller.
        """
        while True:
            cause = None
            try:
                result = work()
            except (_OverBudget, RuntimeError, MemoryError) as error:
                if not self._is_out_of_memory(error):
                    raise
                cause = first_line(error)[:_MAX_CAUSE_LENGTH]

            # Out here, the traceback does not hold the failed attempt's arrays.
            if not self._is_set_on_any_stage(bool(cause)):
                return result
            if shrink():
                notice(f"Short of memory ({cause}). Repeating with fewer rows at a time; the result is the same.")
                self._configure(self._runtime)  # This frees what the allocator has kept.
            else:
                self.zero_grad()
                self._use_leaner_runtime(cause)
            self._model_runner.peak_memory()  # Resets the peak, which is the failed attempt's.

    def _is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, _OverBudget) or backend_of(self.device).is_out_of_memory(error)

    def _is_set_on_any_stage(self, flag: bool) -> bool:
        """Returns whether the flag is set on this rank, or on any other stage of its pipeline."""
        if not self.is_pipeline_parallel:
            return flag
        return bool(all_gather(self._process_group, flag).any())

    def _use_leaner_runtime(self, cause: str | None) -> None:
        """Moves to the next settings. `cause` is None if it was another stage that ran out of memory."""
        proposal = self._leaner(self._runtime) if cause else self._runtime
        runtime = self._agree_on(proposal)
        if runtime is None:
            place_name = self.device.description if cause else "another rank"
            detail = f" ({cause})" if cause else ""
            raise OutOfMemory(
                f"Out of memory on {place_name} at the leanest settings{detail}. "
                "Close other programs or raise machine.memory; `macft plan` shows what else would fit."
            )

        changes = [f"{key}={value}" for key, value in vars(runtime).items() if value != getattr(self._runtime, key)]
        with_changes = f" with {listing(changes)}" if changes else ""
        notice(f"Short of memory ({cause or 'on another rank'}). Repeating{with_changes}; the result is the same.")
        if runtime.stream == self._runtime.stream:
            self._configure(runtime)
        else:
            self._reload(self_checked(self.device, streams=True), runtime)

    def _agree_on(self, proposal: RuntimeConfig | None) -> RuntimeConfig | None:
        """Gives all stages of a pipeline the same micro-batches and groups. Returns None if any has no proposal."""
        if not self.is_pipeline_parallel:
            return proposal
        local_sizes = (proposal.micro_batch_tokens, proposal.group_tokens) if proposal else (0, 0)
        sizes_by_stage = all_gather(self._process_group, *local_sizes)
        micro_batch_tokens, group_tokens = sizes_by_stage.min(axis=0).tolist()
        if proposal is None or micro_batch_tokens == 0:
            return None
        return replace(proposal, micro_batch_tokens=micro_batch_tokens, group_tokens=group_tokens)

    def _configure(self, runtime: RuntimeConfig) -> None:
        self._runtime = runtime
        self._model_runner.configure(runtime)

    def _reload(self, device: Device, runtime: RuntimeConfig) -> None:
        """Loads the model again, in another dtype or with more layers streamed, and carries its state over."""
        placement = place(self.spec, device, runtime.stream, self._load_spec.resolved_placement.layers)
        load_spec = replace(self._load_spec, device=device, placement=placement)
        try:
            _cache_streamed_blocks(load_spec)
        except MacftError as error:
            # The training loop saves after OutOfMemory, and a pipeline cannot save without the other ranks.
            if self.is_pipeline_parallel:
                raise
            raise OutOfMemory(f"Out of memory. {error}") from None

        if device != self.device:
            self._prefetched = None
            if self._frozen_layer_cache:
                self._frozen_layer_cache.clear()
        self._state_during_reload = {part: self._model_runner.state_dict(part, copy=False) for part in self._kept_state}
        self._model_runner.close()
        self._model_runner = load_model_runner(load_spec)
        self._load_spec = load_spec
        self._initial_runtime = None
        self._configure(runtime)
        for part in self._kept_state:
            self.load_state_dict(part, self._state_during_reload.pop(part))

    # Recovery from overflow in float16.

    def retry_on_overflow(self, work: Callable[[], np.ndarray]) -> np.ndarray:
        """Repeats the work in a wider dtype if its result is not finite. It must give all ranks the same result."""
        result = work()
        if not np.isfinite(result).all() and self.upcast_on_all_ranks():
            return work()
        return result

    def upcast_on_all_ranks(self) -> bool:
        """Returns whether any rank upcast. One may have done so before, alone, while sampling its completions."""
        has_upcast = self.upcast()
        return bool(all_gather(self._process_group, has_upcast).any())

    def upcast(self) -> bool:
        """Loads a float16 model again in a dtype with more range. Returns False if it already has such a dtype."""
        device = self.device
        if device.activation_dtype != "float16":
            return False
        runtime = replace(self._runtime, cuda_graphs=False)
        if device.fallback_dtype:  # It takes no more memory than was planned.
            notice(
                f"This model's activations overflow float16, so it computes in {device.fallback_dtype} from here on."
            )
            device = replace(device, dtype=device.fallback_dtype)
            device = self_checked(device, compiles=runtime.compile, streams=runtime.stream > 0)
            runtime = replace(runtime, compile=runtime.compile and device.uses(FastPath.COMPILED_BLOCK))
        else:
            notice("This model's activations overflow float16, so they are held in float32 from here on.")
            device = replace(device, upcasts=True)
        self._reload(device, runtime)
        return True


def _built_lazily(groups: list[list[list[int]]], build: Callable[[list[int]], MicroBatch]) -> list[BuildGroup]:
    """Returns, for each group, a function that builds its micro-batches."""

    def build_group(group: list[list[int]]) -> list[MicroBatch]:
        return [build(indices) for indices in group]

    return [partial(build_group, group) for group in groups]


def _cache_streamed_blocks(load_spec: LoadSpec) -> None:
    """Writes the quantized weights of the streamed layers to disk, where each pass will read them."""
    streamed = load_spec.resolved_placement.streamed
    if load_spec.weights.bits and streamed:
        say(f"Quantizing the layers to stream, once each, into {quantized_cache.root()}.")
        for index in streamed:
            load_spec.weights.cache_on_disk(index)
