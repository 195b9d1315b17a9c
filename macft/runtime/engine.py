"""The engine, which runs examples through a loaded model and keeps it inside its memory budget."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Final, NamedTuple

import numpy as np

from macft.adapters.adapter import Adapter, Tensors
from macft.backends.load_spec import LoadSpec
from macft.backends.model_runner import BoundaryActivations, ForwardMode
from macft.backends.optimizer import OptimizerStep
from macft.backends.process_group import ProcessGroup, SingleProcess, all_gather
from macft.backends.runtime_config import RuntimeConfig
from macft.data.batching.batches import Batcher, MicroBatch
from macft.data.batching.image_inputs import ImageFeatures
from macft.data.batching.objectives import Objective, TopK, TopTokens
from macft.data.batching.order import group_micro_batches
from macft.data.batching.pooling import CachedGradient, Pooling, Reordered, VectorLoss
from macft.data.batching.ranks import assign_to_ranks
from macft.data.examples import Examples
from macft.data.images.record import ImageRecord
from macft.models.embeddings import Embeddings
from macft.runtime.frozen_layer_cache import FrozenLayerCache
from macft.runtime.image_features import ImageEncoder
from macft.runtime.pipeline import BuildGroup, Pipeline
from macft.runtime.recovery import OutOfMemory, RecoveringModel
from macft.tasks.task import StepBatch, Task

_ObjectiveOf = Callable[[list[int], int], Objective | None]
"""Takes a micro-batch's examples and its padded number of loss positions."""


class _FirstPass(NamedTuple):
    """What a forward pass with no gradient has shown of a loss that couples a step's examples."""

    totals: dict[str, float]
    """The loss's totals on the first rank. The others have none, since the ranks' totals are added."""
    gradients: dict[int, np.ndarray]
    """The loss's gradient w.r.t. each example's vector."""


@dataclass(frozen=True)
class LocalBatch:
    """The share of one optimizer step that this rank computes."""

    step_batch: StepBatch
    """The whole step, of all ranks."""
    indices: list[int]
    """This rank's examples. Their loss is weighted over the whole step."""
    dropout_seed: int | None = None
    """None turns dropout off."""
    first_pass: _FirstPass | None = None
    """Only the engine sets this, for a `step_loss` whose examples are not all in one micro-batch."""


class _PrefetchKey(NamedTuple):
    """What tells one training micro-batch from another."""

    step_indices: list[int]
    indices: list[int]
    dropout_seed: int | None


class Engine(RecoveringModel):
    """A loaded model that takes whole lists of examples.

    It splits them into micro-batches, and runs those on this rank or through a pipeline of ranks.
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
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        """Loads the model.

        leaner: returns the settings to try after running out of memory, or None if none are left.
        free_bytes: what the weights and the optimizer leave of the budget, for generation's KV cache.
        max_eval_tokens: a limit for micro-batches that need no gradient, beside `runtime.micro_batch_tokens`.
        may_raise_token_limit: whether those may be larger, to share a long prefix, until memory has run out.
        kept_state: the `state_dict` parts, such as `weights` or `exp_avg`, to carry over if the model is loaded again.
        frozen_layer_cache: the cache to use for as long as `runtime.caches_frozen_outputs` is set.
        check_interrupt: raises to stop the work. It is called after each micro-batch and before each streamed layer.
        image_encoder: the encoder for this `load_spec`, if one has already prepared images. The engine closes it.
        """
        self.free_bytes: Final = free_bytes
        self._embeddings = Embeddings(load_spec.weights)
        self._max_eval_tokens = max_eval_tokens or runtime.micro_batch_tokens
        self._may_raise_token_limit = may_raise_token_limit
        self._frozen_layer_cache = frozen_layer_cache
        self._prefetched: tuple[_PrefetchKey, MicroBatch] | None = None
        super().__init__(load_spec, runtime, leaner, process_group, kept_state, check_interrupt, image_encoder)
        self.image_features: ImageFeatures | None = self._image_encoder
        """What the vision tower makes of images, for a model that has one."""

    @property
    def embeddings(self) -> Embeddings:
        return self._embeddings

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
        if self._image_encoder:
            self._image_encoder.close()
        self._model_runner.close()

    # The vision tower.

    def prepare_images(self, images: Sequence[ImageRecord]) -> None:
        """Encodes those of a data set's images whose features are not in the cache yet, and stores them there."""
        if self._image_encoder:
            self.retry_on_oom(partial(self._image_encoder.prepare, images, self.check_budget_and_interrupt))

    def _update_tower(self) -> None:
        """Gives the tower the values that the optimizer has for its LoRA."""
        if self._image_encoder:
            tensors = self._model_runner.tower_weights()
            self._image_encoder.set_adapter(replace(self._load_spec.adapter, tensors=tensors))

    def _backward_through_tower(self) -> None:
        if not self._image_encoder:
            return
        if not self._image_encoder.is_trained:
            # It is loaded only if a stored file was lost, and the plan has no room for it.
            self._image_encoder.unload_tower()
            return
        gradient = self._image_encoder.backward(self.check_budget_and_interrupt, recompute=self._runtime.recompute > 0)
        if gradient:
            self._model_runner.add_tower_gradient(gradient)

    def _device_changed(self) -> None:
        self._prefetched = None
        if self._frozen_layer_cache:
            self._frozen_layer_cache.clear()

    # The adapter's weights and the optimizer's state.

    def use_adapter(self, adapter: Adapter) -> None:
        """Switches to another adapter of the same base model."""
        if adapter is not self._load_spec.adapter:
            self._model_runner.set_adapter(adapter)
            self._load_spec = replace(self._load_spec, adapter=adapter)
            self._update_tower()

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
        if part == "weights":
            self._update_tower()

    # Batching.

    def batcher(self, shift: int) -> Batcher:
        return replace(self.device.batcher(self.spec, shift), image_features=self.image_features)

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
        if self._process_group.size > 1:
            # The ranks must meet exactly once for this, however often one of them repeats its attempt.
            batch = self._with_first_pass(batch)

        def attempt() -> dict[str, float]:
            ready_batch = self._with_first_pass(batch)
            self._forward_and_backward(ready_batch, loss_scale)
            self._backward_through_tower()
            # An adapted tower gives other features once the optimizer has stepped.
            if next_batch and not (self.image_features is not None and self.image_features.is_trained):
                self._prefetch(next_batch)
            totals = self._model_runner.loss_totals()
            return ready_batch.first_pass.totals if ready_batch.first_pass else totals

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
        self._update_tower()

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

    def _needs_first_pass(self, batch: LocalBatch) -> bool:
        if batch.step_batch.step_loss is None or batch.first_pass:
            return False
        return self._process_group.size > 1 or len(self._split(batch)) > 1

    def _with_first_pass(self, batch: LocalBatch) -> LocalBatch:
        """Computes all ranks' vectors, with the dropout that the backward pass will have, and the loss of those."""
        step = batch.step_batch
        step_loss = step.step_loss
        if step_loss is None or not self._needs_first_pass(batch):
            return batch
        place_of_example = {index: place for place, index in enumerate(step.indices)}
        vectors = np.zeros((len(step.indices), step.task.result_width), np.float32)

        def fill_local_vectors() -> None:
            for indices, outputs in self.task_outputs(step.task, step.examples, batch.indices, batch.dropout_seed):
                vectors[[place_of_example[index] for index in indices]] = outputs

        self._on_all_ranks_or_none(fill_local_vectors)
        all_vectors = self._process_group.all_reduce(vectors)
        totals, gradient = self.retry_on_oom(lambda: self._model_runner.loss_and_gradient(step_loss, all_vectors))
        if self._process_group.rank > 0:
            totals = {}
        return replace(batch, first_pass=_FirstPass(totals, dict(zip(step.indices, gradient))))

    def _on_all_ranks_or_none(self, work: Callable[[], None]) -> None:
        """Raises `OutOfMemory` on every rank if the work does not fit on one, so that none waits for its result."""
        try:
            self.retry_on_oom(work)
        except OutOfMemory:
            all_gather(self._process_group, True)
            raise
        if all_gather(self._process_group, False).any():
            raise OutOfMemory("Another rank ran out of memory at its leanest settings.")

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
        if step.step_loss:
            assert isinstance(objective, Pooling)
            objective = replace(objective, vector_loss=_part_in_step_loss(batch, step.step_loss, indices))
        return batcher.fill(arrangement, self.embeddings, objective, batch.dropout_seed)

    def _prefetch(self, batch: LocalBatch) -> None:
        micro_batches = self._split(batch)
        if micro_batches and not self._needs_first_pass(batch):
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
        """Returns the task's results, (rows, task.result_width), which all ranks compute together.

        The examples that are not in `indices` get zeros.
        """
        if indices is None:
            indices = range(len(examples))
        local_indices = self.local_indices(examples, indices)
        row_starts = np.append(0, np.cumsum(task.result_counts(examples)))

        def local_results() -> np.ndarray:
            results = np.zeros((row_starts[-1], task.result_width), np.float32)
            for batch_indices, outputs in self.task_outputs(task, examples, local_indices):
                rows = [row for index in batch_indices for row in range(row_starts[index], row_starts[index + 1])]
                results[rows] = task.results(examples, batch_indices, outputs)
            return results

        def all_results() -> np.ndarray:
            return self._process_group.all_reduce(self.retry_on_oom(local_results))

        return self.retry_on_overflow(all_results).astype(np.float64)

    def task_outputs(
        self, task: Task, examples: Examples, indices: Sequence[int], dropout_seed: int | None = None
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yields each micro-batch's examples, and their targets' log-probabilities, their logits or their vectors.

        Consume it within `retry_on_oom`. In a pipeline, only the last stage yields anything.
        """

        def objective_of(micro_batch: list[int], padded_size: int) -> Objective | None:
            if task.output.has_classifier_head:
                return None
            return task.objective(examples, micro_batch, micro_batch, padded_size)

        return self._forward(examples, indices, task.shift, "score", objective_of, dropout_seed)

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
        self,
        examples: Examples,
        indices: Sequence[int],
        shift: int,
        mode: ForwardMode,
        objective_of: _ObjectiveOf,
        dropout_seed: int | None = None,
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
            return batcher.fill(arrangement, self.embeddings, objective, dropout_seed)

        groups = self._group_for_streaming(examples, micro_batches)
        outputs_by_group = self._pipeline().results(_built_lazily(groups, build), mode)
        # `strict` also runs the pipeline to its end, where it raises any error that it has held back.
        for group_outputs, group in zip(outputs_by_group, groups, strict=True):
            for batch_indices, outputs in zip(group, group_outputs):
                yield batch_indices, outputs[: unpadded_lengths[batch_indices[0]]]


def _part_in_step_loss(batch: LocalBatch, step_loss: VectorLoss, indices: list[int]) -> VectorLoss:
    """Returns the loss from which one micro-batch runs backward. Without a first pass, it holds the whole step."""
    if batch.first_pass:
        return CachedGradient(np.stack([batch.first_pass.gradients[index] for index in indices]))
    place_of_example = {index: place for place, index in enumerate(indices)}
    return Reordered(step_loss, np.array([place_of_example[index] for index in batch.step_batch.indices], np.int32))


def _built_lazily(groups: list[list[list[int]]], build: Callable[[list[int]], MicroBatch]) -> list[BuildGroup]:
    """Returns, for each group, a function that builds its micro-batches."""

    def build_group(group: list[list[int]]) -> list[MicroBatch]:
        return [build(indices) for indices in group]

    return [partial(build_group, group) for group in groups]
