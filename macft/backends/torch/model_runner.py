"""The `ModelRunner` protocol on torch."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from macft.adapters.adapter import Adapter, Tensors
from macft.backends.decoding.caches import Cache, Decoding, Slots
from macft.backends.decoding.sampling import Draws
from macft.backends.model_runner import BoundaryActivations, Goal, LoadSpec, ModelRunner, RuntimeConfig, Update
from macft.backends.process_group import ProcessGroup
from macft.backends.torch import losses
from macft.backends.torch.arrays import upload
from macft.backends.torch.device import Memory, is_out_of_memory, own_state
from macft.backends.torch.graphs import Graphs
from macft.backends.torch.layers.attention import InSequences
from macft.backends.torch.layers.decoding import ARRAY_OPS
from macft.backends.torch.layers.rows import spread
from macft.backends.torch.model import TorchModel
from macft.backends.torch.passes import BlockPasses
from macft.backends.torch.process_group import TorchProcessGroup
from macft.backends.torch.sampling import sample
from macft.backends.torch.tape import Tape, TapedPasses
from macft.backends.torch.trained import Trained
from macft.data.batching.batches import SMALL_BATCH_TOKENS, MicroBatch
from macft.data.batching.objectives import ClassLoss, LogitScaling, TokenLoss, Totals, mean_weights
from macft.errors import MacftError, first_line
from macft.notices import notice


def load(load_spec: LoadSpec) -> ModelRunner:
    return TorchModelRunner(load_spec)


class TorchModelRunner:
    def __init__(self, load_spec: LoadSpec) -> None:
        self._device = torch.device(load_spec.device.name)
        self._memory = Memory(self._device, load_spec.device.budget)
        self._graphs: Graphs | None = None
        self._totals: Totals = {}
        self._load_spec, self._is_whole = load_spec, load_spec.placed.is_whole
        try:
            with own_state(self._device):
                self._model = TorchModel(load_spec)
                self._adapters: dict[int, Trained] = {}
                self.use(load_spec.adapter)
        except torch.OutOfMemoryError as error:
            self._memory.close()
            raise MacftError(
                f"The model does not fit on {load_spec.device.description}: {first_line(error)[:120]}"
            ) from None
        parameters = self._model.trained.parameters
        self._passes = BlockPasses(self._model, parameters.first_layer, self._memory.sample)
        self._tapes = TapedPasses(load_spec, self._model, parameters.first_layer, self._memory.sample)
        self._first_layer, self._is_prepared = parameters.first_layer, False
        self._memory.release()

    def configure(self, runtime: RuntimeConfig) -> None:
        is_cuda = self._device.type == "cuda"
        self._passes.runtime = replace(
            runtime, compile=runtime.compile and self._model.can_compile, offload=runtime.offload and is_cuda
        )
        self._tapes.recompute = runtime.recompute
        with own_state(self._device):
            self._optimizer.place_moments(self._passes.runtime.offload)
            self._graphs = (
                Graphs(self._passes)
                if runtime.graphs and is_cuda and self._is_whole and self._model.is_static
                else None
            )
        self._is_prepared = False
        self._memory.configure(runtime)

    def accumulate(self, batch: MicroBatch, loss_scale: float, frozen: BoundaryActivations | None = None) -> None:
        if not self._is_whole:
            self.backward(self.forward([batch], None, "gradient"), None, loss_scale)
            return
        with own_state(self._device):
            if not self._is_prepared:
                self._optimizer.prepare()
                if self._passes.runtime.compile:
                    self._try_compiling(batch)
                self._is_prepared = True
            self._accumulate(batch, loss_scale, frozen)

    def frozen_outputs(self, batch: MicroBatch) -> BoundaryActivations:
        with own_state(self._device):
            return self.boundary_activations(self._tapes.forward([batch], None, False, self._first_layer))[0]

    def forward(
        self, batches: Sequence[MicroBatch], inputs: Sequence[BoundaryActivations] | None, goal: Goal
    ) -> list[Tape]:
        down_to = self._first_layer if goal == "gradient" else None
        self._model.stream.expect_forward(sum(len(batch.tokens) for batch in batches), goal != "hidden", down_to)
        with own_state(self._device):
            if goal == "gradient" and not self._is_prepared:
                self._optimizer.prepare()
                self._is_prepared = True
            return self._tapes.forward(batches, inputs, training=goal == "gradient")

    def boundary_activations(self, tapes: list[Tape]) -> list[BoundaryActivations]:
        return [
            BoundaryActivations(_to_host(t.end.detach()), len(t.last) if isinstance(t.last, tuple) else 0)
            for t in tapes
        ]

    def results(self, tapes: list[Tape], goal: Goal) -> list[np.ndarray]:
        with own_state(self._device):
            ends = [(tape.batch, tape.hidden) for tape in tapes]
            if goal == "hidden":
                return [_to_host(self._at_loss_positions(*end)) for end in ends]
            if isinstance(tapes[0].batch.objective, TokenLoss):
                return [_to_host(found) for found, *_ in self._log_probabilities(ends, with_grads=False)]
            return [_to_host(self._class_logits(hidden, batch)) for batch, hidden in ends]

    def backward(self, tapes: list[Tape], grads: Sequence[np.ndarray] | None, loss_scale: float) -> list[np.ndarray]:
        with own_state(self._device):
            if grads is None:
                given = self._loss_grads([(tape.batch, tape.hidden.detach()) for tape in tapes], loss_scale)
            else:
                given = (upload(grad, self._device) for grad in grads)
            for grad, tape in zip(given, tapes):
                self._tapes.start_back(tape, grad)
            self._model.stream.expect_backward(self._first_layer)
            return list(map(_to_host, self._tapes.backward(tapes)))

    def wait(self) -> dict[str, float]:
        return {name: float(total) for name, total in self._totals.items()}

    def gradient_norm(self, group: ProcessGroup) -> float:
        with own_state(self._device):
            if isinstance(group, TorchProcessGroup):
                group.all_reduce_in_place(self._optimizer.buffer("gradient"))
            return self._optimizer.norm()

    def update(self, update: Update) -> None:
        with own_state(self._device):
            self._optimizer.update(update)
            self._model.trained.measured.clear()
            self._totals = {}

    def discard(self) -> None:
        with own_state(self._device):
            self._optimizer.clear()
            self._totals = {}

    def score(self, batch: MicroBatch) -> np.ndarray:
        return self.results(self.forward([batch], None, "score"), "score")[0]

    def hidden(self, batch: MicroBatch, decoding: Decoding | None = None) -> np.ndarray:
        with own_state(self._device):
            return _to_host(self._hidden(batch, decoding, with_head=False))

    def fault(self, batch: MicroBatch) -> str | None:
        with own_state(self._device):
            model, context = self._model, self._model.context(batch)
            hidden = model.hidden(context).float()
            if model.call_check.unchecked:
                return "transformers does not call each of its blocks"
            if model.architecture.family.verified:  # Its head is macft's own, whatever transformers' does.
                return None
            model.whole.set_output_embeddings(head := torch.nn.Identity())
            head.weight = context.tables[0]  # Some models ask for its type.
            expected = losses.finished_logits(LogitScaling.of(model.architecture), hidden)
            if not torch.allclose(model.hidden(context, through=model.whole).float(), expected, 0.02, 1e-3):
                return "it scales or caps its logits in a way that macft does not know"
            return None

    def logits(self, batch: MicroBatch) -> np.ndarray:
        with own_state(self._device):
            return _to_host(self._model.head.logits(self._hidden(batch, None, with_head=True)))

    def next_tokens(self, batch: MicroBatch, decoding: Decoding, draws: Draws | None) -> list[int]:
        with own_state(self._device):
            return sample(self._model.head.logits(self._hidden(batch, decoding, with_head=True)), draws).tolist()

    def refill(self, slots: Slots, sources: Sequence[int | Cache], shape: tuple[int, int]) -> None:
        with own_state(self._device):
            slots.refill(sources, shape, ARRAY_OPS)

    def use(self, adapter: Adapter) -> None:
        load_spec = self._load_spec
        with own_state(self._device):
            if id(adapter) not in self._adapters:
                self._adapters[id(adapter)] = Trained(
                    adapter, load_spec.weights.architecture, load_spec.device, load_spec.placed.layers
                )
            self._model.use(trained := self._adapters[id(adapter)])
        self._optimizer = trained.optimizer
        self._model.head.trained_rows = adapter.tokens, trained.token_rows(load_spec.weights.architecture.lm_head)

    def state(self, part: str, *, copy: bool = True) -> Tensors:
        with own_state(self._device):
            return self._optimizer.state(part, copy)

    def restore(self, part: str, tensors: Tensors) -> None:
        with own_state(self._device):
            self._optimizer.restore(part, tensors)
            self._model.trained.measured.clear()

    def peak_memory(self) -> int:
        return self._memory.take_peak()

    def release_memory(self) -> None:
        self._memory.release()

    def is_out_of_memory(self, error: Exception) -> bool:
        return is_out_of_memory(error)

    def close(self) -> None:
        if not hasattr(self, "_model"):
            return
        self._model.stream.close()
        del self._graphs, self._passes, self._tapes, self._model, self._optimizer, self._adapters
        gc.collect()
        self._memory.close()

    def _accumulate(self, batch: MicroBatch, loss_scale: float, frozen: BoundaryActivations | None = None) -> None:
        # A last block unlike the others would be compiled, and recorded, once more.
        context = self._model.context(
            replace(batch, needed=None) if self._graphs or self._passes.runtime.compile else batch
        )
        given = frozen and frozen.result(upload(frozen.values, self._device, self._model.activation_dtype))

        def loss(hidden: Tensor) -> Tensor:
            return next(self._loss_grads([(batch, hidden.detach())], loss_scale))

        is_small = len(batch.tokens) <= SMALL_BATCH_TOKENS and isinstance(context.places, InSequences)
        if not (self._graphs and is_small and not frozen and self._graphs.run(context, loss)):
            hidden = self._passes.forward(context, given)
            self._passes.backward(hidden, loss(hidden))

    def _try_compiling(self, batch: MicroBatch) -> None:
        """Runs the batch at no weight. Compiling needs tools that a machine may lack."""
        if self._model.call_check.unchecked:  # Its hooks cannot be compiled.
            self._model.hidden(self._model.context(batch))
        totals = dict(self._totals)
        try:
            self._accumulate(batch, 0.0)
        except torch._dynamo.exc.TorchDynamoException as error:
            if self._passes.runtime.strict:
                raise
            notice(f"torch.compile does not work here ({first_line(error)}), so the layers run uncompiled.")
            self._passes.runtime = replace(self._passes.runtime, compile=False)
        self._totals = totals

    def _loss_grads(self, ends: list[tuple[MicroBatch, Tensor]], loss_scale: float) -> Iterator[Tensor]:
        """Adds to the totals and to the head's gradient, and gives the gradient by each batch's last hidden states."""
        scored = [] if isinstance(ends[0][0].objective, ClassLoss) else self._log_probabilities(ends, with_grads=True)
        self._memory.sample()
        while ends:
            batch, hidden = ends.pop(0)
            if isinstance(batch.objective, ClassLoss):
                yield self._class_grad(batch, hidden, loss_scale)
            else:
                yield self._token_grad(batch, hidden, *scored.pop(0), loss_scale)

    def _class_grad(self, batch: MicroBatch, hidden: Tensor, loss_scale: float) -> Tensor:
        assert isinstance(batch.objective, ClassLoss)
        with torch.enable_grad():
            logits = self._class_logits(hidden.requires_grad_(), batch)
            totals = batch.objective.loss(losses.framework(self._device), logits)
            (totals["loss"] * loss_scale).backward()
        self._add(totals)
        assert hidden.grad is not None
        return hidden.grad

    def _token_grad(
        self,
        batch: MicroBatch,
        hidden: Tensor,
        found: Tensor,
        grads: Tensor | None,
        logsumexp: Tensor,
        loss_scale: float,
    ) -> Tensor:
        assert isinstance(batch.objective, TokenLoss) and grads is not None
        with torch.enable_grad():
            log_probs = found.detach().requires_grad_()
            totals = batch.objective.loss(losses.framework(self._device), log_probs)
            (weights,) = torch.autograd.grad(totals["loss"], log_probs)
        self._add(totals)
        self._model.head.add_row_grads(
            batch, partial(self._at_loss_positions, batch, hidden), found, logsumexp, weights * loss_scale
        )
        loss_positions, weighted = (
            upload(batch.loss_positions, self._device),
            grads.float().mul_(weights[:, None] * loss_scale),
        )
        return (
            torch.zeros_like(hidden, dtype=torch.float32)
            .index_add_(0, loss_positions.long(), weighted)
            .to(hidden.dtype)
        )

    def _add(self, totals: Totals) -> None:
        self._totals |= {name: self._totals.get(name, 0) + total.detach() for name, total in totals.items()}

    def _log_probabilities(self, ends: list[tuple[MicroBatch, Tensor]], with_grads: bool) -> list[losses.Scores]:
        rows, targets = (
            [self._at_loss_positions(*end) for end in ends],
            [upload(batch.targets, self._device) for batch, _ in ends],
        )
        return self._model.head.log_probabilities(
            rows, targets, self._passes.runtime.loss_chunk, with_grads, ends[0][0].temperature
        )

    def _hidden(self, batch: MicroBatch, decoding: Decoding | None, with_head: bool) -> Tensor:
        self._model.stream.expect_forward(len(batch.tokens), with_head, None)
        hidden = self._model.hidden(self._model.context(batch, decoding))
        self._memory.sample()
        return self._at_loss_positions(batch, hidden)

    def _at_loss_positions(self, batch: MicroBatch, hidden: Tensor) -> Tensor:
        return hidden.index_select(0, upload(batch.loss_positions, self._device))

    def _class_logits(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        if batch.owners is None:
            pooled = spread(hidden, upload(batch.loss_positions, self._device))
        else:
            pooled = upload(mean_weights(batch.owners, len(batch.loss_positions)), self._device) @ hidden.float()
        return losses.class_logits(self._model.architecture, dict(self._optimizer.weights[-1]), pooled)


def _to_host(tensor: Tensor) -> np.ndarray:
    return tensor.float().cpu().numpy()
