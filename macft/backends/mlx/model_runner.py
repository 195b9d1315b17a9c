"""The `ModelRunner` protocol on MLX."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import mlx.core as mx
import numpy as np

from macft.adapters.adapter import Adapter, Tensors
from macft.backends.decoding.caches import Cache, Decoding, Slots
from macft.backends.decoding.sampling import Draws
from macft.backends.mlx import losses
from macft.backends.mlx.arrays import ARRAY_OPS, to_host, upload
from macft.backends.mlx.device import Limits, is_out_of_memory, on_device
from macft.backends.mlx.faults import find_fault
from macft.backends.mlx.model import MlxModel
from macft.backends.mlx.passes import BlockPasses, Tape
from macft.backends.mlx.process_group import MlxProcessGroup
from macft.backends.mlx.sampling import sample
from macft.backends.mlx.trained import Trained, named_pieces
from macft.backends.mlx.trees import unflatten
from macft.backends.model_runner import BoundaryActivations, Goal, LoadSpec, ModelRunner, RuntimeConfig, Update
from macft.backends.process_group import ProcessGroup
from macft.data.batching.batches import MicroBatch
from macft.data.batching.objectives import ClassLoss, TokenLoss, Totals, mean_weights
from macft.errors import MacftError


def load(load_spec: LoadSpec) -> ModelRunner:
    return MlxModelRunner(load_spec)


class MlxModelRunner:
    def __init__(self, load_spec: LoadSpec) -> None:
        self._device = load_spec.device
        self._adapters: dict[int, tuple[Trained, BlockPasses]] = {}
        self._runtime = RuntimeConfig()
        self._limits = Limits(load_spec.device)
        mx.reset_peak_memory()
        try:
            with self._on_device():
                self._model = MlxModel(load_spec)
            self.use(load_spec.adapter)
        except BaseException:
            self._limits.close()
            raise
        self._totals: list[dict[str, mx.array]] = []
        self.configure(RuntimeConfig())

    def configure(self, runtime: RuntimeConfig) -> None:
        self._runtime = runtime
        self._passes.configure(runtime)
        mx.set_cache_limit(runtime.cache_bytes)
        mx.clear_cache()

    def accumulate(self, batch: MicroBatch, loss_scale: float, frozen: BoundaryActivations | None = None) -> None:
        self.backward(self.forward([batch], [frozen] if frozen else None, "gradient"), None, loss_scale)

    def frozen_outputs(self, batch: MicroBatch) -> BoundaryActivations:
        with self._on_device():
            return self.boundary_activations(self._passes.forward([batch], None, False, self._parameters.first_layer))[
                0
            ]

    def forward(
        self, batches: Sequence[MicroBatch], inputs: Sequence[BoundaryActivations] | None, goal: Goal
    ) -> list[Tape]:
        down_to = self._parameters.first_layer if goal == "gradient" else None
        self._model.stream.expect_forward(sum(len(batch.tokens) for batch in batches), goal != "hidden", down_to)
        with self._on_device():
            if goal == "gradient":
                self._optimizer.prepare()
            return self._passes.forward(batches, inputs, training=goal == "gradient")

    def boundary_activations(self, tapes: list[Tape]) -> list[BoundaryActivations]:
        with self._on_device():
            results = [unflatten(*tape.last)[0] for tape in tapes]
            return [
                BoundaryActivations(to_host(r[0]), len(r)) if isinstance(r, tuple) else BoundaryActivations(to_host(r))
                for r in results
            ]

    def results(self, tapes: list[Tape], goal: Goal) -> list[np.ndarray]:
        with self._on_device():
            if goal == "hidden":
                return [to_host(tape.hidden[upload(tape.batch.loss_positions)]) for tape in tapes]
            if isinstance(tapes[0].batch.objective, TokenLoss):
                return [to_host(found) for (found,) in self._log_probabilities(tapes, with_grads=False)]
            head = self._optimizer.vectors("weights")[-1]
            return [to_host(self._class_logits(head, tape.hidden, tape.batch)) for tape in tapes]

    def backward(self, tapes: list[Tape], grads: Sequence[np.ndarray] | None, loss_scale: float) -> list[np.ndarray]:
        with self._on_device():
            if grads is None:
                is_classes = isinstance(tapes[0].batch.objective, ClassLoss)
                scored = [[]] * len(tapes) if is_classes else self._log_probabilities(tapes, with_grads=True)
                for tape in tapes:
                    self._passes.start_back(tape, self._loss_grad(tape, scored.pop(0), loss_scale))
            for tape, grad in zip(tapes, grads or ()):
                self._passes.start_back(tape, upload(grad))
            self._model.stream.expect_backward(self._parameters.first_layer)
            return list(map(to_host, self._passes.backward(tapes)))

    def wait(self) -> dict[str, float]:
        with self._on_device():
            mx.eval(self._totals, self._optimizer.vectors("gradient"))
        return {name: sum(float(own[name]) for own in self._totals) for name in (self._totals or [{}])[0]}

    def gradient_norm(self, group: ProcessGroup) -> float:
        with self._on_device():
            if isinstance(group, MlxProcessGroup):
                gradient = self._optimizer.vectors("gradient")
                gradient[:] = group.all_reduce_arrays(gradient)
            return self._optimizer.norm(self._passes.evaluate)

    def update(self, update: Update) -> None:
        with self._on_device():
            self._optimizer.update(update, self._passes.evaluate)
            self._weights_changed()
        self.discard()

    def discard(self) -> None:
        self._optimizer.clear()
        self._totals = []

    def score(self, batch: MicroBatch) -> np.ndarray:
        return self.results(self.forward([batch], None, "score"), "score")[0]

    def hidden(self, batch: MicroBatch, decoding: Decoding | None = None) -> np.ndarray:
        with self._on_device():
            return to_host(self._hidden(batch, decoding, "hidden"))

    def logits(self, batch: MicroBatch) -> np.ndarray:
        with self._on_device():
            return to_host(self._model.head.logits(self._hidden(batch, None, "score")))

    def next_tokens(self, batch: MicroBatch, decoding: Decoding, draws: Draws | None) -> list[int]:
        with self._on_device():
            return sample(self._model.head.logits(self._hidden(batch, decoding, "score")), draws).tolist()

    def refill(self, slots: Slots, sources: Sequence[int | Cache], shape: tuple[int, int]) -> None:
        with self._on_device():
            slots.refill(sources, shape, ARRAY_OPS)

    def use(self, adapter: Adapter) -> None:
        model, load_spec = self._model, self._model.load_spec
        with self._on_device():
            if id(adapter) not in self._adapters:
                model.trained = Trained(adapter, model.architecture, load_spec.device, load_spec.placed.layers)
                self._adapters[id(adapter)] = model.trained, BlockPasses(model)
            model.trained, self._passes = self._adapters[id(adapter)]
            self._parameters, self._optimizer = model.trained.parameters, model.trained.optimizer
            self._passes.configure(self._runtime)
            self._give_rows_to_head()

    def fault(self, batch: MicroBatch) -> str | None:
        with self._on_device():
            return find_fault(self._model, self._optimizer.vectors("weights"), batch)

    def state(self, part: str, *, copy: bool = True) -> Tensors:
        with self._on_device():
            return self._optimizer.state(part, copy)

    def restore(self, part: str, tensors: Tensors) -> None:
        with self._on_device():
            self._optimizer.restore(part, tensors)
            self._weights_changed()

    def peak_memory(self) -> int:
        peak = max(mx.get_peak_memory(), mx.get_active_memory())
        mx.reset_peak_memory()
        return peak

    def release_memory(self) -> None:
        mx.clear_cache()

    def is_out_of_memory(self, error: Exception) -> bool:
        return is_out_of_memory(error)

    def close(self) -> None:
        if not hasattr(self, "_model"):
            return
        self._model.stream.close()
        del self._passes, self._model, self._optimizer, self._adapters
        gc.collect()
        self._limits.close()

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        try:
            with on_device(self._device):
                yield
        except RuntimeError as error:
            if "Impacting Interactivity" not in str(error) and "ImpactingInteractivity" not in str(error):
                raise
            raise MacftError(
                "macOS stopped the GPU's work because it kept the display waiting. Let the display sleep, or lower "
                "machine.micro_batch_tokens. The same command resumes from the last checkpoint."
            ) from error

    def _weights_changed(self) -> None:
        self._model.trained.norms.clear()
        self._give_rows_to_head()

    def _give_rows_to_head(self) -> None:
        model = self._model
        if model.load_spec.has_lm_head and (rows := model.trained.token_rows(model.architecture.lm_head)) is not None:
            model.head.use_rows(model.trained.adapter.tokens, rows)

    def _loss_grad(self, tape: Tape, scored: list[mx.array], loss_scale: float) -> mx.array:
        """Adds to the totals and to the head's gradient, and returns the gradient by the last hidden states."""
        batch, hidden = tape.batch, tape.hidden
        objective, gradient = batch.objective, self._optimizer.vectors("gradient")
        if isinstance(objective, ClassLoss):
            head = self._optimizer.vectors("weights")[-1]

            def class_loss(head: mx.array, hidden: mx.array) -> Totals:
                return objective.loss(losses.FRAMEWORK, self._class_logits(head, hidden, batch))

            totals, (head_grad, grad) = losses.with_gradient(class_loss, [head, hidden], loss_scale)
            gradient[-1] = gradient[-1] + head_grad
        else:
            assert objective is not None
            loss_positions, (found, grads, logsumexp) = upload(batch.loss_positions), scored
            totals, (weights,) = losses.with_gradient(partial(objective.loss, losses.FRAMEWORK), [found])
            if self._model.trained.adapter.tokens:
                of_rows = self._model.head.row_grads(
                    batch, hidden[loss_positions], found, logsumexp, weights * loss_scale
                )
                self._model.trained.add_row_grads(self._model.architecture.lm_head, of_rows)
            grad = mx.zeros(hidden.shape, mx.float32).at[loss_positions].add(grads * (weights[:, None] * loss_scale))
        grad = grad.astype(hidden.dtype)
        self._passes.evaluate(grad, totals, gradient[-1])
        self._totals.append(totals)
        return grad

    def _log_probabilities(self, tapes: list[Tape], with_grads: bool) -> list[list[mx.array]]:
        hiddens = [tape.hidden[upload(tape.batch.loss_positions)] for tape in tapes]
        targets = [tape.batch.targets for tape in tapes]
        chunk, compiled, evaluate = self._passes.runtime.loss_chunk, self._passes.compiled, self._passes.evaluate
        return self._model.head.log_probabilities(
            hiddens, targets, chunk, compiled, with_grads, tapes[0].batch.temperature, evaluate
        )

    def _hidden(self, batch: MicroBatch, decoding: Decoding | None, goal: Goal) -> mx.array:
        if decoding is None:
            return self.forward([batch], None, goal)[0].hidden[upload(batch.loss_positions)]
        self._model.stream.expect_forward(len(batch.tokens), goal != "hidden", None)
        return self._model.decode(batch, decoding, self._optimizer.vectors("weights"))[upload(batch.loss_positions)]

    def _class_logits(self, head: mx.array, hidden: mx.array, batch: MicroBatch) -> mx.array:
        hidden = hidden.astype(mx.float32)
        if batch.owners is None:
            pooled = hidden[upload(batch.loss_positions)]
        else:
            pooled = upload(mean_weights(batch.owners, len(batch.loss_positions))) @ hidden
        return losses.class_logits(self._model.architecture, named_pieces(head, self._parameters.shapes[-1]), pooled)
