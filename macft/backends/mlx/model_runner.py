"""`ModelRunner` on MLX."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import cast

import mlx.core as mx
import numpy as np

from macft.adapters.adapter import Adapter, Tensors
from macft.backends.decoding.kv_cache import DecodeBatch
from macft.backends.decoding.sampling import SamplingInputs
from macft.backends.load_spec import LoadSpec
from macft.backends.mlx import compatibility, losses, probes
from macft.backends.mlx.adapter import MlxAdapter, split_vector
from macft.backends.mlx.arrays import ARRAY_OPS, to_host, upload
from macft.backends.mlx.decoding.decoder import Decoder
from macft.backends.mlx.device import MemoryLimits, running_on
from macft.backends.mlx.model import MlxModel
from macft.backends.mlx.process_group import MlxProcessGroup
from macft.backends.mlx.sampling import sample
from macft.backends.mlx.tape import MlxTape, MlxTapePasses
from macft.backends.model import DeviceAdapter, TargetScores
from macft.backends.model_runner import ForwardMode, ModelRunner
from macft.backends.optimizer import OptimizerStep
from macft.backends.parameters import OUTSIDE_BLOCKS
from macft.backends.probes import Probe
from macft.backends.process_group import ProcessGroup
from macft.backends.runtime_config import RuntimeConfig
from macft.data.batching.batches import MicroBatch
from macft.data.batching.objectives import ClassLoss, Framework, TokenLoss, Totals, VectorObjective, mean_weights


class MlxModelRunner(ModelRunner[MlxTape, mx.array]):
    """Loads a model onto Metal or the CPU, and holds MLX's memory limits for it until it is closed."""

    _model: MlxModel
    _tape_passes: MlxTapePasses
    _cache_ops = ARRAY_OPS

    def __init__(self, load_spec: LoadSpec) -> None:
        super().__init__(load_spec)
        self._totals: list[Totals] = []
        """Each micro-batch's totals, which are summed on the host."""
        self._limits = MemoryLimits(load_spec.device)
        mx.reset_peak_memory()
        try:
            with self._on_device():
                self._model = MlxModel(load_spec)
            self._tape_passes = MlxTapePasses(self._model)
            self._decoder = Decoder(self._model)
            self.set_adapter(load_spec.adapter)
        except BaseException:
            self._limits.close()
            raise
        self.configure(self._runtime)

    def configure(self, runtime: RuntimeConfig) -> None:
        super().configure(runtime)
        self._model.adapter.optimizer.evaluate = self._tape_passes.evaluate
        self._decoder.forget_adapters()
        mx.set_cache_limit(runtime.cache_bytes)
        self.release_memory()

    def loss_totals(self) -> dict[str, float]:
        with self._on_device():
            mx.eval(self._totals, self._model.adapter.optimizer.vectors("gradient"))
        if not self._totals:
            return {}
        return {name: sum(float(totals[name]) for totals in self._totals) for name in self._totals[0]}

    def optimizer_step(self, step: OptimizerStep) -> None:
        self._decoder.forget_adapters()
        super().optimizer_step(step)

    def load_state_dict(self, part: str, tensors: Tensors) -> None:
        self._decoder.forget_adapters()
        super().load_state_dict(part, tensors)

    def next_tokens(
        self, batch: MicroBatch, decoding: DecodeBatch, sampling_inputs: SamplingInputs | None
    ) -> list[int]:
        with self._on_device():
            tokens = self._sample(self._infer_logits(batch, decoding), sampling_inputs)
            if self._decoder.can_decode(decoding):
                mx.async_eval(tokens)
                self._decoder.build_next_step(batch, decoding)
            return cast(list[int], tokens.tolist())

    def find_incompatibility(self, batch: MicroBatch) -> str | None:
        with self._on_device():
            return compatibility.find_incompatibility(self._model, batch)

    def peak_memory(self) -> int:
        peak = max(mx.get_peak_memory(), mx.get_active_memory())
        mx.reset_peak_memory()
        return peak

    def release_memory(self) -> None:
        mx.clear_cache()

    # The loss

    def _loss_gradient(
        self, batch: MicroBatch, hidden: mx.array, scores: TargetScores[mx.array] | None, loss_scale: float
    ) -> mx.array:
        if isinstance(batch.objective, VectorObjective):
            totals, grad = self._vector_loss(batch, hidden, loss_scale)
        elif scores is None:
            totals, grad = self._classifier_loss(batch, hidden, loss_scale)
        else:
            totals, grad = self._token_loss(batch, hidden, scores, loss_scale)
        grad = grad.astype(hidden.dtype)
        self._tape_passes.evaluate(grad, totals, self._model.adapter.gradient(OUTSIDE_BLOCKS))
        self._totals.append(totals)
        return grad

    def _token_loss(
        self, batch: MicroBatch, hidden: mx.array, scores: TargetScores[mx.array], loss_scale: float
    ) -> tuple[Totals, mx.array]:
        """Returns the totals and the float32 gradient w.r.t. `hidden`, and adds to that of new tokens' rows."""
        assert isinstance(batch.objective, TokenLoss)
        model = self._model
        loss_positions = upload(batch.loss_positions)
        loss = partial(batch.objective.loss, losses.FRAMEWORK)
        totals, (log_prob_grads,) = losses.totals_and_grads(loss, [scores.log_probs])
        log_prob_grads = log_prob_grads * loss_scale

        if model.adapter.new_tokens:
            row_grads = model.lm_head.trained_row_grads(batch, hidden[loss_positions], scores, log_prob_grads)
            model.adapter.add_row_grads(model.spec.lm_head, row_grads)

        # A token that sequences share may be a loss position several times, so its gradients are added.
        position_grads = scores.hidden_grads * log_prob_grads[:, None]
        return totals, mx.zeros(hidden.shape, mx.float32).at[loss_positions].add(position_grads)

    def _classifier_loss(self, batch: MicroBatch, hidden: mx.array, loss_scale: float) -> tuple[Totals, mx.array]:
        """Returns the totals and the gradient w.r.t. `hidden`, and adds to the classifier's gradient."""
        objective = batch.objective
        assert isinstance(objective, ClassLoss)
        adapter = self._model.adapter

        def loss(head_vector: mx.array, hidden: mx.array) -> Totals:
            return objective.loss(losses.FRAMEWORK, self._classify(batch, hidden, head_vector))

        inputs = [adapter.vector(OUTSIDE_BLOCKS), hidden]
        totals, (head_grad, hidden_grad) = losses.totals_and_grads(loss, inputs, loss_scale)
        adapter.add_gradient(OUTSIDE_BLOCKS, head_grad)
        return totals, hidden_grad

    def _score_targets(
        self, batches: list[MicroBatch], hiddens: list[mx.array], with_grads: bool
    ) -> list[TargetScores[mx.array]]:
        return self._model.lm_head.score_targets(
            list(map(self._at_loss_positions, batches, hiddens)),
            [batch.targets for batch in batches],
            self._runtime.loss_chunk,
            with_grads,
            batches[0].temperature,
            self._tape_passes.compiled,
            self._tape_passes.evaluate,
        )

    def _classifier_logits(self, batch: MicroBatch, hidden: mx.array) -> mx.array:
        return self._classify(batch, hidden, self._model.adapter.vector(OUTSIDE_BLOCKS))

    def _classify(self, batch: MicroBatch, hidden: mx.array, head_vector: mx.array) -> mx.array:
        """Computes `_classifier_logits` from the head's flat vector, so that they can be differentiated by it."""
        hidden = hidden.astype(mx.float32)
        output = self._model.adapter.on_host.output
        if batch.sequence_ids is None or not output.is_pooled:
            pooled = self._at_loss_positions(batch, hidden)
        else:
            pooled = upload(mean_weights(batch.sequence_ids, len(batch.loss_positions))) @ hidden
        head = split_vector(head_vector, self._model.adapter.layout.shapes[OUTSIDE_BLOCKS])
        logits = losses.classifier_logits(self._model.spec, output, head, pooled)
        scales = self._model.adapter.on_host.output_scales
        return logits if scales is None else logits * upload(scales)

    def _clear_totals(self) -> None:
        self._totals = []

    # The rest of what `ModelRunner` asks for

    def _on_device(self) -> AbstractContextManager[None]:
        return running_on(self._load_spec.device, "machine.micro_batch_tokens")

    def _upload(self, values: np.ndarray) -> mx.array:
        return upload(values)

    def _to_host(self, values: mx.array) -> np.ndarray:
        return to_host(values)

    @property
    def _framework(self) -> Framework:
        return losses.FRAMEWORK

    def _upcast(self, values: mx.array) -> mx.array:
        return values.astype(mx.float32)

    def _differentiate(
        self, loss: Callable[[mx.array], Totals], values: mx.array, scale: float
    ) -> tuple[Totals, mx.array]:
        totals, (grad,) = losses.totals_and_grads(loss, [values], scale)
        return totals, grad

    def _connect(self, probe: Probe) -> AbstractContextManager[Callable[[int], None]]:
        return probes.connected(self._model, probe)

    def _upload_adapter(self, adapter: Adapter) -> MlxAdapter:
        return MlxAdapter(adapter, self._load_spec)

    def _activate_adapter(self, adapter: DeviceAdapter[mx.array]) -> None:
        assert isinstance(adapter, MlxAdapter)
        self._tape_passes.configure(self._runtime)  # The compiled blocks have the former adapter's shapes in them.
        adapter.optimizer.evaluate = self._tape_passes.evaluate
        self._model.set_adapter(adapter)

    def _allocate_optimizer(self) -> None:
        self._decoder.forget_adapters()  # A training step is planned with all the memory.
        super()._allocate_optimizer()

    def _infer_hidden(self, batch: MicroBatch, decoding: DecodeBatch | None, mode: ForwardMode) -> mx.array:
        if decoding is None:
            (tape,) = self.forward([batch], None, mode)
            return self._at_loss_positions(batch, tape.hidden)
        self._decoder.prepare(decoding)
        if self._decoder.can_decode(decoding):
            return self._at_loss_positions(batch, self._decoder.decode(batch, decoding))
        decoding.slots.next_step = None  # It would continue the cache as it was before this pass.
        self._prefetch_for_forward([batch], mode)
        return self._at_loss_positions(batch, self._model.decode(batch, decoding))

    def _at_loss_positions(self, batch: MicroBatch, hidden: mx.array) -> mx.array:
        return hidden[upload(batch.loss_positions)]

    def _sample(self, logits: mx.array, sampling_inputs: SamplingInputs | None) -> mx.array:
        return sample(logits, sampling_inputs)

    def _all_reduce_gradient(self, group: ProcessGroup) -> None:
        if isinstance(group, MlxProcessGroup):
            gradient = self._model.adapter.optimizer.vectors("gradient")
            gradient[:] = group.all_reduce_arrays(gradient)

    def _drop_model(self) -> None:
        self._decoder.forget_adapters()
        del self._decoder
        super()._drop_model()

    def _restore_memory_limits(self) -> None:
        self._limits.close()
