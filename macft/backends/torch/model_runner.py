"""`ModelRunner` on torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from macft.adapters.adapter import Adapter
from macft.backends.decoding.kv_cache import DecodeBatch
from macft.backends.decoding.sampling import SamplingInputs
from macft.backends.load_spec import LoadSpec
from macft.backends.model import DeviceAdapter, TargetScores
from macft.backends.model_runner import BoundaryActivations, ForwardMode, ModelRunner
from macft.backends.parameters import OUTSIDE_BLOCKS
from macft.backends.probes import Probe
from macft.backends.process_group import ProcessGroup
from macft.backends.runtime_config import RuntimeConfig
from macft.backends.torch import compatibility, losses, probes
from macft.backends.torch.adapter import TorchAdapter
from macft.backends.torch.arrays import ARRAY_OPS, to_host, upload
from macft.backends.torch.cuda_graphs import CudaGraphs
from macft.backends.torch.device import MemoryTracker, on_device
from macft.backends.torch.layers.attention import VarlenLayout
from macft.backends.torch.model import TorchModel
from macft.backends.torch.padded_rows import gather
from macft.backends.torch.process_group import TorchProcessGroup
from macft.backends.torch.resident import ResidentPasses
from macft.backends.torch.sampling import sample
from macft.backends.torch.tape import TorchTape, TorchTapePasses
from macft.backends.transport import Transport
from macft.data.batching.batches import SMALL_BATCH_TOKENS, MicroBatch
from macft.data.batching.objectives import ClassLoss, Framework, TokenLoss, Totals, VectorObjective, mean_weights
from macft.errors import MacftError, first_line
from macft.notices import notice

_MAX_QUOTED_CHARACTERS = 120


class TorchModelRunner(ModelRunner[TorchTape, Tensor]):
    """Loads a model onto CUDA, MPS or the CPU, and keeps torch within the memory budget until it is closed."""

    _model: TorchModel
    _cache_ops = ARRAY_OPS

    def __init__(self, load_spec: LoadSpec) -> None:
        super().__init__(load_spec)
        self._device = torch.device(load_spec.device.name)
        self._memory = MemoryTracker(self._device, load_spec.device.budget)
        self._is_resident = load_spec.resolved_placement.is_fully_resident
        """Whether every block is in this process's memory."""
        self._is_ready_to_train = False
        """Whether the optimizer is allocated, and any compiling has been tried, under the current settings."""
        self._cuda_graphs: CudaGraphs | None = None
        self._totals: Totals = {}
        """The sums so far. They stay on the device, so that adding to them waits for nothing."""
        try:
            with self._on_device():
                self._model = TorchModel(load_spec)
            self.set_adapter(load_spec.adapter)
        except torch.OutOfMemoryError as error:
            self._memory.close()
            cause = first_line(error)[:_MAX_QUOTED_CHARACTERS]
            raise MacftError(f"The model does not fit on {load_spec.device.description}: {cause}") from None
        self._resident_passes = ResidentPasses(self._model, self._memory.sample)
        self._tape_passes = TorchTapePasses(self._model, self._memory.sample)
        self._memory.release()

    def configure(self, runtime: RuntimeConfig) -> None:
        super().configure(runtime)
        is_cuda = self._device.type == "cuda"
        offload = runtime.offload and is_cuda
        compiles = runtime.compile and self._model.can_compile
        uses_graphs = runtime.cuda_graphs and is_cuda and self._is_resident and self._model.has_static_weights
        self._resident_passes.runtime = replace(runtime, compile=compiles, offload=offload)
        with self._on_device():
            self._model.adapter.optimizer.place_moments(offload)
            self._cuda_graphs = CudaGraphs(self._resident_passes) if uses_graphs else None
        self._is_ready_to_train = False
        self._memory.configure(runtime)

    def forward_backward(self, batch: MicroBatch, loss_scale: float, frozen: BoundaryActivations | None = None) -> None:
        if not self._is_resident:
            super().forward_backward(batch, loss_scale, frozen)
            return
        self._check_images([batch])
        with self._on_device():
            if not self._is_ready_to_train:
                self._model.adapter.optimizer.allocate()
                if self._resident_passes.runtime.compile:
                    self._try_compiling(batch)
                self._is_ready_to_train = True
            self._resident_forward_backward(batch, loss_scale, frozen)

    def frozen_outputs(self, batch: MicroBatch) -> BoundaryActivations:
        on_device = super().frozen_outputs(batch)
        return replace(on_device, values=to_host(on_device.values))

    def transport(self, stages: ProcessGroup) -> Transport:
        if isinstance(stages, TorchProcessGroup):
            return stages.link
        return super().transport(stages)

    def loss_totals(self) -> dict[str, float]:
        return {name: float(total) for name, total in self._totals.items()}

    def find_incompatibility(self, batch: MicroBatch) -> str | None:
        with self._on_device():
            return compatibility.find_incompatibility(self._model, batch)

    def peak_memory(self) -> int:
        return self._memory.take_peak()

    def release_memory(self) -> None:
        """Has nothing to do. torch's allocators reuse blocks for any size, and emptying CUDA's would stall the GPU."""

    # Training a model that is wholly in memory

    def _resident_forward_backward(
        self, batch: MicroBatch, loss_scale: float, frozen: BoundaryActivations | None = None
    ) -> None:
        passes = self._resident_passes
        if self._cuda_graphs or passes.runtime.compile:
            # A last block that skips tokens is unlike the others, and would be compiled and captured once more.
            batch = replace(batch, last_layer_positions=None)
        device_batch = self._model.upload_batch(batch)

        def loss_gradient(hidden: Tensor) -> Tensor:
            # The graph is cut here, so that autograd never holds the logits.
            hidden = hidden.detach()
            (scores,) = self._scores_for_loss([batch], [hidden])
            return self._loss_gradient(batch, hidden, scores, loss_scale)

        is_small = len(batch.embedding_indices) <= SMALL_BATCH_TOKENS
        suits_a_graph = is_small and not frozen and isinstance(device_batch.layout, VarlenLayout)
        if self._cuda_graphs and suits_a_graph and self._cuda_graphs.run(device_batch, loss_gradient):
            return

        frozen_output = None
        if frozen:
            frozen_output = frozen.as_block_output(upload(frozen.values, self._device, self._model.activation_dtype))
        hidden = passes.forward(device_batch, frozen_output)
        passes.backward(hidden, loss_gradient(hidden))

    def _try_compiling(self, batch: MicroBatch) -> None:
        """Compiles the blocks in a trial pass, and gives up compiling if this machine lacks the tools for it.

        The trial has a loss scale of zero, so that it adds nothing to the gradient.
        """
        if self._model.call_check.unchecked:  # The check's hooks cannot be compiled, so it takes a pass of its own.
            self._model.forward(self._model.upload_batch(batch))
        passes = self._resident_passes
        totals_before = dict(self._totals)
        try:
            self._resident_forward_backward(batch, loss_scale=0.0)
        except torch._dynamo.exc.TorchDynamoException as error:
            if passes.runtime.strict:
                raise
            notice(f"torch.compile does not work here ({first_line(error)}), so the layers run uncompiled.")
            passes.runtime = replace(passes.runtime, compile=False)
        self._totals = totals_before

    # The loss

    def _scores_for_loss(self, batches: list[MicroBatch], hiddens: list[Tensor]) -> list[TargetScores[Tensor] | None]:
        scores = super()._scores_for_loss(batches, hiddens)
        self._memory.sample()
        return scores

    def _loss_gradient(
        self, batch: MicroBatch, hidden: Tensor, scores: TargetScores[Tensor] | None, loss_scale: float
    ) -> Tensor:
        if isinstance(batch.objective, VectorObjective):
            totals, grad = self._vector_loss(batch, hidden, loss_scale)
        elif scores is None:
            totals, grad = self._classifier_loss(batch, hidden, loss_scale)
        else:
            totals, grad = self._token_loss(batch, hidden, scores, loss_scale)
        for name, total in totals.items():
            self._totals[name] = self._totals.get(name, 0) + total.detach()
        return grad

    def _token_loss(
        self, batch: MicroBatch, hidden: Tensor, scores: TargetScores[Tensor], loss_scale: float
    ) -> tuple[Totals, Tensor]:
        """Returns the totals and the gradient with respect to `hidden`, (tokens, hidden_size).

        The LM head is outside autograd. `scores.hidden_grads` has each log-probability's gradient with respect to its
        hidden state, and the chain rule is applied here. The head's rows for any new tokens get their gradient too.
        """
        assert isinstance(batch.objective, TokenLoss) and scores.hidden_grads is not None
        with torch.enable_grad():
            log_probs = scores.log_probs.detach().requires_grad_()
            totals = batch.objective.loss(self._framework, log_probs)
            (log_prob_grads,) = torch.autograd.grad(totals["loss"], log_probs)
        log_prob_grads = log_prob_grads * loss_scale

        if self._model.adapter.new_tokens:
            self._model.lm_head.add_row_grads(batch, self._at_loss_positions(batch, hidden), scores, log_prob_grads)

        # A token that sequences share may be a loss position several times, so its gradients are added.
        loss_positions = upload(batch.loss_positions, self._device).long()
        position_grads = scores.hidden_grads.float().mul_(log_prob_grads[:, None])
        grad = torch.zeros_like(hidden, dtype=torch.float32).index_add_(0, loss_positions, position_grads)
        return totals, grad.to(hidden.dtype)

    def _classifier_loss(self, batch: MicroBatch, hidden: Tensor, loss_scale: float) -> tuple[Totals, Tensor]:
        """Returns the totals and the gradient with respect to `hidden`. Autograd adds to the classifier's gradient."""
        assert isinstance(batch.objective, ClassLoss)
        hidden = hidden.detach().requires_grad_()
        with torch.enable_grad():
            logits = self._classifier_logits(batch, hidden)
            totals = batch.objective.loss(self._framework, logits)
            (totals["loss"] * loss_scale).backward()
        assert hidden.grad is not None
        return totals, hidden.grad

    def _score_targets(
        self, batches: list[MicroBatch], hiddens: list[Tensor], with_grads: bool
    ) -> list[TargetScores[Tensor]]:
        return self._model.lm_head.score_targets(
            list(map(self._at_loss_positions, batches, hiddens)),
            [upload(batch.targets, self._device) for batch in batches],
            self._runtime.loss_chunk,
            with_grads,
            batches[0].temperature,
        )

    def _classifier_logits(self, batch: MicroBatch, hidden: Tensor) -> Tensor:
        output = self._model.adapter.on_host.output
        if batch.sequence_ids is None or not output.is_pooled:
            pooled = gather(hidden, upload(batch.loss_positions, self._device))
        else:
            pooled = upload(mean_weights(batch.sequence_ids, len(batch.loss_positions)), self._device) @ hidden.float()
        head = self._model.adapter.tensors(OUTSIDE_BLOCKS)
        logits = losses.classifier_logits(self._model.spec, output, head, pooled)
        scales = self._model.adapter.on_host.output_scales
        return logits if scales is None else logits * upload(scales, self._device)

    def _clear_totals(self) -> None:
        self._totals = {}

    # The rest of what `ModelRunner` asks for

    def _on_device(self) -> AbstractContextManager[None]:
        return on_device(self._device)

    def _upload(self, values: np.ndarray) -> Tensor:
        return upload(values, self._device)

    def _to_host(self, values: Tensor) -> np.ndarray:
        return to_host(values)

    @property
    def _framework(self) -> Framework:
        return losses.framework(self._device)

    def _upcast(self, values: Tensor) -> Tensor:
        return values.float()

    def _differentiate(self, loss: Callable[[Tensor], Totals], values: Tensor, scale: float) -> tuple[Totals, Tensor]:
        values = values.detach().requires_grad_()
        with torch.enable_grad():
            totals = loss(values)
            (grad,) = torch.autograd.grad(totals["loss"] * scale, values)
        return totals, grad

    def _connect(self, probe: Probe) -> AbstractContextManager[Callable[[int], None]]:
        return probes.connected(self._model, probe)

    def _upload_adapter(self, adapter: Adapter) -> TorchAdapter:
        return TorchAdapter(adapter, self._load_spec)

    def _activate_adapter(self, adapter: DeviceAdapter[Tensor]) -> None:
        assert isinstance(adapter, TorchAdapter)
        self._model.set_adapter(adapter)

    def _allocate_optimizer(self) -> None:
        if not self._is_ready_to_train:  # It makes a view for every tensor, which is too slow to repeat for each pass.
            super()._allocate_optimizer()
            self._is_ready_to_train = True

    def _infer_hidden(self, batch: MicroBatch, decoding: DecodeBatch | None, mode: ForwardMode) -> Tensor:
        self._prefetch_for_forward([batch], mode)
        hidden = self._model.forward(self._model.upload_batch(batch, decoding))
        self._memory.sample()
        return self._at_loss_positions(batch, hidden)

    def _at_loss_positions(self, batch: MicroBatch, hidden: Tensor) -> Tensor:
        return hidden.index_select(0, upload(batch.loss_positions, self._device))

    def _sample(self, logits: Tensor, sampling_inputs: SamplingInputs | None) -> Tensor:
        return sample(logits, sampling_inputs)

    def _all_reduce_gradient(self, group: ProcessGroup) -> None:
        if isinstance(group, TorchProcessGroup):
            group.link.all_reduce_in_place(self._model.adapter.optimizer.buffer("gradient"))

    def _drop_model(self) -> None:
        del self._cuda_graphs, self._resident_passes
        super()._drop_model()

    def _restore_memory_limits(self) -> None:
        self._memory.close()
