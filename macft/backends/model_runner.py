"""`ModelRunner`: a model that is loaded on a device, as training and inference see it.

A training step is `forward_backward` for each micro-batch, and then `gradient_norm` and `optimizer_step`. With streamed
blocks or pipeline parallelism, the caller drives `forward` and `backward` itself, for groups of micro-batches.

It takes and returns host data, apart from what a `Transport` carries.
`mlx/model_runner.py` and `torch/model_runner.py` supply the arithmetic.
"""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

import numpy as np

from macft.adapters.adapter import Adapter, Tensors
from macft.backends.decoding.kv_cache import ArrayOps, DecodeBatch, KVCache, SlottedKVCache
from macft.backends.decoding.sampling import SamplingInputs
from macft.backends.load_spec import LoadSpec
from macft.backends.model import ArrayT, DeviceAdapter, FrozenModel, TargetScores
from macft.backends.optimizer import OptimizerStep
from macft.backends.parameters import TOWER
from macft.backends.probes import Probe
from macft.backends.process_group import ProcessGroup
from macft.backends.runtime_config import RuntimeConfig
from macft.backends.top_tokens import find_top_tokens, score_soft_targets
from macft.backends.transport import HostTransport, Transport, ValuesT
from macft.data.batching.batches import MicroBatch
from macft.data.batching.objectives import (
    ClassLoss,
    Framework,
    SoftTargetLoss,
    TokenLoss,
    TopK,
    Totals,
    VectorObjective,
)
from macft.data.batching.pooling import VectorLoss
from macft.errors import MacftError

if TYPE_CHECKING:
    from macft.backends.tape import Tape, TapePasses

ForwardMode = Literal["train", "score", "hidden"]
"""What follows a forward pass: the loss and backward pass (train), only the head (score), or neither (hidden)."""

TapeT = TypeVar("TapeT", bound="Tape")


@dataclass(frozen=True)
class BoundaryActivations(Generic[ValuesT]):
    """A block's output, on its way to the next rank or to the cache of the frozen blocks' outputs."""

    values: ValuesT
    """The hidden states, in the shape that the block gave them. For the cache they are float32 on the host.

    For a rank, they are whatever the runner's `transport` carries, which may be the device's own array.
    """
    tuple_length: int = 0
    """The length of the tuple that the block returns, with the hidden states first, or 0 if it returns only them."""

    def as_block_output(self, hidden: ArrayT) -> ArrayT | tuple[ArrayT | None, ...]:
        """Wraps the uploaded `values` as the block would have returned them."""
        if not self.tuple_length:
            return hidden
        placeholders = [None] * (self.tuple_length - 1)
        return (hidden, *placeholders)


class ModelRunner(ABC, Generic[TapeT, ArrayT]):
    """Accumulates gradients, steps the optimizer, scores and decodes, for one model on one device."""

    _model: FrozenModel[ArrayT]
    _tape_passes: "TapePasses[TapeT, ArrayT]"
    _cache_ops: ArrayOps

    def __init__(self, load_spec: LoadSpec) -> None:
        self._load_spec = load_spec
        self._runtime = RuntimeConfig()
        self._adapters: dict[int, DeviceAdapter[ArrayT]] = {}
        """Every adapter that has been used, by the `id` of its host form."""
        self.image_refusal: MacftError | None = None
        """What a micro-batch with images raises, if the check on loading found that they would be computed wrongly."""

    def configure(self, runtime: RuntimeConfig) -> None:
        """Applies these settings from the next pass on, and releases cached memory."""
        self._runtime = runtime
        self._tape_passes.configure(runtime)

    # Training

    def forward_backward(self, batch: MicroBatch, loss_scale: float, frozen: BoundaryActivations | None = None) -> None:
        """Adds the micro-batch's gradient, times `loss_scale`, to the sum. It need not wait for the device.

        If `frozen` is what `frozen_outputs` returned for this micro-batch, those blocks are skipped.
        """
        inputs = [frozen] if frozen else None
        tapes = self.forward([batch], inputs, "train")
        self.backward(tapes, None, loss_scale)

    def frozen_outputs(self, batch: MicroBatch) -> BoundaryActivations:
        """Runs only the blocks below the lowest adapted one, and returns their output."""
        with self._on_device():
            (tape,) = self._tape_passes.forward([batch], None, training=False, stop=self._first_trained_layer)
            return self._tape_passes.boundary_activations(tape)

    def loss_and_gradient(self, loss: VectorLoss, vectors: np.ndarray) -> tuple[dict[str, float], np.ndarray]:
        """Returns the totals of a loss of `vectors`, (examples, dimensions), and its gradient w.r.t. them."""
        totals: dict[str, float] = {}
        gradient = np.zeros_like(vectors)
        with self._on_device():
            uploaded = self._upload(vectors)
            for part in loss.parts():
                part_totals, part_gradient = self._differentiate(partial(part.loss, self._framework), uploaded, 1.0)
                gradient += self._to_host(part_gradient)
                for name, total in part_totals.items():
                    totals[name] = totals.get(name, 0.0) + float(self._to_host(total))
        return totals, gradient

    @abstractmethod
    def loss_totals(self) -> dict[str, float]:
        """Waits for the device, and returns the loss and the objective's other sums since the gradient was cleared."""

    def gradient_norm(self, group: ProcessGroup) -> float:
        """All-reduces the gradient across the group, and returns its L2 norm."""
        with self._on_device():
            self._all_reduce_gradient(group)
            return self._model.adapter.optimizer.gradient_norm()

    def optimizer_step(self, step: OptimizerStep) -> None:
        """Takes an AdamW step, and clears the gradient and the loss totals."""
        with self._on_device():
            self._model.adapter.optimizer.step(step)
            self._weights_changed()
        self._clear_totals()

    def zero_grad(self) -> None:
        """Clears the gradient and the loss totals."""
        with self._on_device():
            self._model.adapter.optimizer.zero_grad()
        self._clear_totals()

    # Groups of micro-batches, for streamed blocks and pipeline parallelism

    def forward(
        self, batches: Sequence[MicroBatch], inputs: Sequence[BoundaryActivations] | None, mode: ForwardMode
    ) -> list[TapeT]:
        """Runs the micro-batches through this rank's blocks, from the previous rank's `inputs` if there are any.

        Returns a tape for each, to be given to `boundary_activations`, `outputs` or `backward`.
        """
        training = mode == "train"
        self._prefetch_for_forward(batches, mode)
        with self._on_device():
            if training:
                self._allocate_optimizer()
            return self._tape_passes.forward(batches, inputs, training)

    def boundary_activations(self, tapes: list[TapeT]) -> list[BoundaryActivations]:
        """Returns what the next rank takes as its `inputs`. The tapes stay valid for `backward`."""
        with self._on_device():
            return [self._tape_passes.boundary_activations(tape) for tape in tapes]

    def transport(self, stages: ProcessGroup) -> Transport:
        """Returns what carries the values of `boundary_activations`, and the gradients of `backward`, between ranks."""
        return HostTransport(stages)

    def outputs(self, tapes: list[TapeT], mode: ForwardMode) -> list[np.ndarray]:
        """On the last rank, returns for each micro-batch what `score` or `hidden_states` would."""
        batches = [tape.batch for tape in tapes]
        hiddens = [self._final_hidden(tape) for tape in tapes]
        with self._on_device():
            if mode == "hidden":
                outputs = map(self._at_loss_positions, batches, hiddens)
                return list(map(self._to_host, outputs))
            objective = batches[0].objective
            if isinstance(objective, VectorObjective):
                return list(map(self._vectors, batches, hiddens))
            if isinstance(objective, TopK):
                selected = list(map(self._at_loss_positions, batches, hiddens))
                packed = find_top_tokens(self._model.lm_head, selected, objective, self._runtime.loss_chunk)
                return list(map(self._to_host, packed))
            if isinstance(objective, SoftTargetLoss):
                all_scores = self._score_soft_targets(batches, hiddens, with_grads=False)
                return list(map(self._log_probs_and_top_tokens, all_scores))
            if isinstance(objective, TokenLoss):
                all_scores = self._score_targets(batches, hiddens, with_grads=False)
                return [self._to_host(scores.log_probs) for scores in all_scores]
            outputs = map(self._classifier_logits, batches, hiddens)
            return list(map(self._to_host, outputs))

    def backward(
        self, tapes: list[TapeT], grads: Sequence[np.ndarray | ArrayT] | None, loss_scale: float
    ) -> Sequence[np.ndarray | ArrayT]:
        """Adds the micro-batches' gradient to the sum, starting from the next rank's `grads` or else from the loss.

        Returns the `grads` for the previous rank, each shaped as the `inputs` that came from it.
        """
        with self._on_device():
            if grads is None:
                self._start_backward_from_loss(tapes, loss_scale)
            else:
                for tape, grad in zip(tapes, grads):
                    self._tape_passes.start_backward(tape, self._upload(grad) if isinstance(grad, np.ndarray) else grad)
            self._model.stream.expect_backward(self._first_trained_layer)
            return self._tape_passes.backward(tapes)

    # Inference

    def score(self, batch: MicroBatch) -> np.ndarray:
        """Returns the targets' log-probabilities, (positions,), or a classifier's logits, (positions, labels).

        For soft targets it returns (positions, 2): each one's log-probability, and the model's likeliest token.
        For `TopK` it returns what that unpacks, and for a `VectorObjective` (examples, dimensions).
        """
        tapes = self.forward([batch], None, "score")
        return self.outputs(tapes, "score")[0]

    def hidden_states(self, batch: MicroBatch, decoding: DecodeBatch | None = None) -> np.ndarray:
        """Returns the final hidden states at the loss positions, (positions, hidden_size).

        With `decoding`, the tokens continue its KV caches and are added to them.
        """
        with self._on_device(), self._mixing_adapters(decoding):
            return self._to_host(self._infer_hidden(batch, decoding, "hidden"))

    def logits(self, batch: MicroBatch) -> np.ndarray:
        """Returns the logits at the loss positions, (positions, vocab_size)."""
        with self._on_device():
            return self._to_host(self._infer_logits(batch, None))

    def next_tokens(
        self, batch: MicroBatch, decoding: DecodeBatch, sampling_inputs: SamplingInputs | None
    ) -> list[int]:
        """Adds the tokens to the KV caches, and samples the token that follows each loss position."""
        with self._on_device():
            return self._sample(self._infer_logits(batch, decoding), sampling_inputs).tolist()

    def next_tokens_with_logits(
        self, batch: MicroBatch, decoding: DecodeBatch, sampling_inputs: SamplingInputs | None, rows: Sequence[int]
    ) -> tuple[list[int], list[np.ndarray]]:
        """Does what `next_tokens` does, and also returns the unedited logits, (vocab_size,), of these rows."""
        with self._on_device():
            logits = self._infer_logits(batch, decoding)
            tokens = self._sample(logits, sampling_inputs).tolist()
            return tokens, [self._to_host(logits[row]) for row in rows]

    def reorder_cache(self, slots: SlottedKVCache, sources: Sequence[int | KVCache], shape: tuple[int, int]) -> None:
        """Moves sequences into and within the batched KV cache, and resizes it to `shape`."""
        with self._on_device():
            slots.refill(sources, shape, self._cache_ops)

    # The adapter and its state

    def set_adapter(self, adapter: Adapter) -> None:
        """Switches to another adapter of the same base model. Every adapter stays on the device once it is used."""
        with self._on_device():
            self._activate_adapter(self._device_adapter(adapter))

    def state_dict(self, part: str, *, copy: bool = True) -> Tensors:
        """Returns this rank's `weights`, `gradient`, `exp_avg` or `exp_avg_sq`, under the adapter's names.

        Without `copy`, the arrays may be the backend's own memory, and must be read before the next step.
        """
        with self._on_device():
            return self._model.adapter.optimizer.state_dict(part, copy)

    def load_state_dict(self, part: str, tensors: Tensors) -> None:
        """Replaces one of the parts that `state_dict` returns."""
        with self._on_device():
            self._model.adapter.optimizer.load_state_dict(part, tensors)
            self._weights_changed()

    def tower_weights(self) -> Tensors:
        """Returns the present values of the LoRA on the vision tower. The optimizer has them, though no layer here."""
        with self._on_device():
            return {name: self._to_host(values) for name, values in self._model.adapter.tensors(TOWER).items()}

    def add_tower_gradient(self, gradient: Tensors) -> None:
        """Adds to the gradient w.r.t. each of `tower_weights`."""
        with self._on_device():
            self._model.adapter.optimizer.add_gradient(TOWER, gradient)

    # Calibrating quantized weights

    @contextmanager
    def probed(self, probe: Probe) -> Iterator[None]:
        """Has the probe measure the passes of `forward` and `backward`. The blocks must not be compiled."""
        with self._connect(probe) as after_block:
            self._tape_passes.after_block = after_block
            try:
                yield
            finally:
                self._tape_passes.after_block = None

    def reread_streamed(self) -> None:
        """Has the next pass read every streamed weight anew, since their values have changed."""
        self._model.stream.forget()

    # Checks and memory

    @abstractmethod
    def find_incompatibility(self, batch: MicroBatch) -> str | None:
        """Runs the batch, and describes any way in which the library's code breaks macft's assumptions about it."""

    @abstractmethod
    def peak_memory(self) -> int:
        """Returns the peak, in bytes, since the last call."""

    @abstractmethod
    def release_memory(self) -> None:
        """Keeps the framework's cache of freed buffers from growing in a long-lived process. It may be called often."""

    def close(self) -> None:
        """Frees the model, and restores the framework's memory limits. It may be called twice."""
        if not hasattr(self, "_model"):
            return
        self._model.stream.close()
        self._drop_model()
        gc.collect()
        self._restore_memory_limits()

    # Steps that both backends share

    @property
    def _first_trained_layer(self) -> int:
        return self._model.adapter.layout.first_layer

    def _prefetch_for_forward(self, batches: Sequence[MicroBatch], mode: ForwardMode) -> None:
        """Tells the stream what the coming pass needs, so that it reads ahead."""
        self._check_images(batches)
        num_tokens = sum(len(batch.embedding_indices) for batch in batches)
        needs_head = mode != "hidden"
        backward_ends_at = self._first_trained_layer if mode == "train" else None
        self._model.stream.expect_forward(num_tokens, needs_head, backward_ends_at)

    def _check_images(self, batches: Sequence[MicroBatch]) -> None:
        if self.image_refusal and any(batch.images for batch in batches):
            raise self.image_refusal

    def _allocate_optimizer(self) -> None:
        self._model.adapter.optimizer.allocate()

    def _weights_changed(self) -> None:
        self._model.mixed_lora.forget()
        self._model.weights_changed()

    def _final_hidden(self, tape: TapeT) -> ArrayT:
        assert tape.hidden is not None, "only the last rank has the final hidden states"
        return tape.hidden

    def _start_backward_from_loss(self, tapes: list[TapeT], loss_scale: float) -> None:
        # Scores are popped, and hidden states and gradients get no name, so that each is freed once it is used.
        batches = [tape.batch for tape in tapes]
        scores = self._scores_for_loss(batches, [self._final_hidden(tape) for tape in tapes])
        for tape in tapes:
            self._tape_passes.start_backward(
                tape, self._loss_gradient(tape.batch, self._final_hidden(tape), scores.pop(0), loss_scale)
            )

    def _scores_for_loss(self, batches: list[MicroBatch], hiddens: list[ArrayT]) -> list[TargetScores[ArrayT] | None]:
        """Runs the LM head for a whole group, so that a streamed head is read once. Other losses get None."""
        if isinstance(batches[0].objective, ClassLoss | VectorObjective):
            return [None] * len(batches)
        if isinstance(batches[0].objective, SoftTargetLoss):
            return list(self._score_soft_targets(batches, hiddens, with_grads=True))
        return list(self._score_targets(batches, hiddens, with_grads=True))

    def _score_soft_targets(
        self, batches: list[MicroBatch], hiddens: list[ArrayT], with_grads: bool
    ) -> list[TargetScores[ArrayT]]:
        selected = list(map(self._at_loss_positions, batches, hiddens))
        objectives = [batch.objective for batch in batches if isinstance(batch.objective, SoftTargetLoss)]
        return score_soft_targets(self._model.lm_head, selected, objectives, self._runtime.loss_chunk, with_grads)

    def _vectors(self, batch: MicroBatch, hidden: ArrayT) -> np.ndarray:
        assert isinstance(batch.objective, VectorObjective)
        selected = self._upcast(self._at_loss_positions(batch, hidden))
        return self._to_host(batch.objective.vectors(self._framework, selected))

    def _vector_loss(self, batch: MicroBatch, hidden: ArrayT, loss_scale: float) -> tuple[Totals, ArrayT]:
        """Returns the totals and the gradient w.r.t. `hidden`. A shared token's gradients are added in float32."""
        objective = batch.objective
        assert isinstance(objective, VectorObjective)

        def loss(hidden: ArrayT) -> Totals:
            return objective.loss(self._framework, self._at_loss_positions(batch, self._upcast(hidden)))

        return self._differentiate(loss, hidden, loss_scale)

    def _log_probs_and_top_tokens(self, scores: TargetScores[ArrayT]) -> np.ndarray:
        assert scores.top_token is not None
        return np.column_stack([self._to_host(scores.log_probs), self._to_host(scores.top_token)])

    def _infer_logits(self, batch: MicroBatch, decoding: DecodeBatch | None) -> ArrayT:
        with self._mixing_adapters(decoding):
            return self._model.lm_head.logits(self._infer_hidden(batch, decoding, "score"))

    @contextmanager
    def _mixing_adapters(self, decoding: DecodeBatch | None) -> Iterator[None]:
        """Has the linear layers apply each row's own adapter, in the place of the one in use, if they differ."""
        if not decoding or not decoding.adapters:
            yield
            return
        model = self._model
        with model.mixed_lora.applied(decoding, list(map(self._device_adapter, decoding.adapters))):
            model.context.mixed_lora = model.mixed_lora
            try:
                yield
            finally:
                model.context.mixed_lora = None

    def _device_adapter(self, adapter: Adapter) -> DeviceAdapter[ArrayT]:
        if id(adapter) not in self._adapters:
            self._adapters[id(adapter)] = self._upload_adapter(adapter)
        return self._adapters[id(adapter)]

    def _drop_model(self) -> None:
        """Deletes every reference to the model and its adapters."""
        del self._tape_passes, self._model, self._adapters

    # What a backend supplies. `hidden` is always a micro-batch's final hidden states, (tokens, hidden_size).

    @abstractmethod
    def _on_device(self) -> AbstractContextManager[None]:
        """Selects the device, and sets aside whatever modes the calling program has turned on."""

    @abstractmethod
    def _upload(self, values: np.ndarray) -> ArrayT:
        """Copies an array to the device."""

    @abstractmethod
    def _to_host(self, values: ArrayT) -> np.ndarray:
        """Brings an array to the host, as float32."""

    @property
    @abstractmethod
    def _framework(self) -> Framework:
        """What a task's formulas need of this backend."""

    @abstractmethod
    def _upcast(self, values: ArrayT) -> ArrayT:
        """Returns an array in float32."""

    @abstractmethod
    def _differentiate(self, loss: Callable[[ArrayT], Totals], values: ArrayT, scale: float) -> tuple[Totals, ArrayT]:
        """Returns `loss(values)`, and the gradient of `scale` times its entry `loss` w.r.t. `values`."""

    @abstractmethod
    def _connect(self, probe: Probe) -> AbstractContextManager[Callable[[int], None]]:
        """Has the layers report to the probe. Yields what is to be called at each block's end, with its index."""

    @abstractmethod
    def _upload_adapter(self, adapter: Adapter) -> DeviceAdapter[ArrayT]:
        """Puts an adapter's tensors on the device."""

    @abstractmethod
    def _activate_adapter(self, adapter: DeviceAdapter[ArrayT]) -> None:
        """Has the model compute with an adapter that `_upload_adapter` returned."""

    @abstractmethod
    def _infer_hidden(self, batch: MicroBatch, decoding: DecodeBatch | None, mode: ForwardMode) -> ArrayT:
        """Runs the whole model with no gradient, and returns (positions, hidden_size)."""

    @abstractmethod
    def _at_loss_positions(self, batch: MicroBatch, hidden: ArrayT) -> ArrayT:
        """Selects (positions, hidden_size)."""

    @abstractmethod
    def _score_targets(
        self, batches: list[MicroBatch], hiddens: list[ArrayT], with_grads: bool
    ) -> list[TargetScores[ArrayT]]:
        """Runs the LM head at each micro-batch's loss positions."""

    @abstractmethod
    def _classifier_logits(self, batch: MicroBatch, hidden: ArrayT) -> ArrayT:
        """Pools the hidden states, and runs the classifier's head. Returns (positions, labels)."""

    @abstractmethod
    def _loss_gradient(
        self, batch: MicroBatch, hidden: ArrayT, scores: TargetScores[ArrayT] | None, loss_scale: float
    ) -> ArrayT:
        """Returns the scaled loss's gradient w.r.t. `hidden`, and adds to the loss totals and the head's gradient."""

    @abstractmethod
    def _sample(self, logits: ArrayT, sampling_inputs: SamplingInputs | None) -> ArrayT:
        """Chooses a token for each row of `logits`, (rows, vocab_size)."""

    @abstractmethod
    def _all_reduce_gradient(self, group: ProcessGroup) -> None:
        """Sums the gradient across the ranks. A single process has nothing to do."""

    @abstractmethod
    def _clear_totals(self) -> None:
        """Forgets the loss totals."""

    @abstractmethod
    def _restore_memory_limits(self) -> None:
        """Gives the framework back the limits that it had before the model was loaded."""
