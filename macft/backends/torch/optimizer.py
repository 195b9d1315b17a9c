"""AdamW on torch."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from macft.adapters.adapter import Tensors
from macft.backends.devices import Device, FastPath
from macft.backends.optimizer import ADAM_BETAS, ADAM_EPSILON, ADAM_MOMENTS, FlatAdamW, OptimizerStep
from macft.backends.parameters import ParameterLayout, split_points
from macft.backends.torch.arrays import from_host

_NORM_ROW = 1024  # The buffers are padded to a multiple of it, for `gradient_norm`.
_OFFLOADED_VALUES_AT_ONCE = 1 << 22
_HOST = torch.device("cpu")


class TorchAdamW(FlatAdamW):
    """Holds the weights, the gradient and Adam's two moments, the state's four parts, as one flat buffer each.

    The parameters, and their `grad`, are views of those buffers.
    """

    def __init__(self, layout: ParameterLayout, tensors: Tensors, device: Device) -> None:
        super().__init__(layout)
        self._is_fused = device.uses(FastPath.FUSED_OPTIMIZER)
        self._device = torch.device(device.name)
        self._moments_device = self._device
        self._buffers: dict[str, Tensor] = {}
        self.load_state_dict("weights", tensors)
        self.parameters: list[dict[str, nn.Parameter]] = []
        """For each block, and then for `TOWER` and `OUTSIDE_BLOCKS`, its trained tensors by name."""
        for views in self._named_views("weights"):
            self.parameters.append({name: nn.Parameter(view) for name, view in views.items()})

    def buffer(self, part: str) -> Tensor:
        """Returns all of this part as one flat tensor, which starts as zeros."""
        if part not in self._buffers:
            size = (sum(self._layout.sizes) // _NORM_ROW + 1) * _NORM_ROW
            device = self._moments_device if part in ADAM_MOMENTS else self._device
            is_offloaded = device != self._device
            self._buffers[part] = torch.zeros(size, dtype=torch.float32, device=device, pin_memory=is_offloaded)
        return self._buffers[part]

    def place_moments(self, offload: bool) -> None:
        """Moves Adam's moments to pinned host memory, or back to the device."""
        self._moments_device = _HOST if offload else self._device
        for part in ADAM_MOMENTS:
            if part in self._buffers and self._buffers[part].device != self._moments_device:
                moment = self._buffers.pop(part)
                self.buffer(part).copy_(moment)

    def allocate(self) -> None:
        for parameters, grads in zip(self.parameters, self._named_views("gradient")):
            for name, grad in grads.items():
                parameters[name].grad = grad  # Autograd adds to it in place.
        for part in ADAM_MOMENTS:
            self.buffer(part)

    def zero_grad(self) -> None:
        if "gradient" in self._buffers:
            self._buffers["gradient"].zero_()

    def gradient_norm(self) -> float:
        # In two stages, since a CPU loses precision when it adds millions of squares in one float32.
        row_norms = self.buffer("gradient").view(-1, _NORM_ROW).norm(dim=1)
        return float(row_norms.norm())

    def step(self, step: OptimizerStep) -> None:
        gradient = self.buffer("gradient").mul_(step.gradient_factor)
        piece_size = len(gradient)
        if self._moments_device != self._device:  # Offloaded moments visit the device a piece at a time.
            piece_size = _OFFLOADED_VALUES_AT_ONCE
        pieces_by_part = [self.buffer(part).split(piece_size) for part in ("weights", "gradient", *ADAM_MOMENTS)]
        for pieces in zip(*pieces_by_part):
            self._step_piece(step, *pieces)
        gradient.zero_()

    def _step_piece(
        self, step: OptimizerStep, weights: Tensor, grad: Tensor, stored_exp_avg: Tensor, stored_exp_avg_sq: Tensor
    ) -> None:
        """Updates in place the same span, (size,), of each buffer."""
        exp_avg = stored_exp_avg.to(self._device, non_blocking=True)
        exp_avg_sq = stored_exp_avg_sq.to(self._device, non_blocking=True)
        counter_device = self._device if self._is_fused else _HOST
        steps_done = torch.full((), step.number - 1, dtype=torch.float32, device=counter_device)
        adamw(
            params=[weights],
            grads=[grad],
            exp_avgs=[exp_avg],
            exp_avg_sqs=[exp_avg_sq],
            max_exp_avg_sqs=[],
            state_steps=[steps_done],
            fused=self._is_fused,
            foreach=False,
            amsgrad=False,
            maximize=False,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            eps=ADAM_EPSILON,
            lr=step.learning_rate,
            weight_decay=step.weight_decay,
        )
        if exp_avg is not stored_exp_avg:
            stored_exp_avg.copy_(exp_avg, non_blocking=True)
        if exp_avg_sq is not stored_exp_avg_sq:
            stored_exp_avg_sq.copy_(exp_avg_sq, non_blocking=True)

    def _add_to_gradient(self, index: int, vector: np.ndarray) -> None:
        self._vectors("gradient")[index].add_(from_host(vector).to(self._device))

    def _read_vectors(self, part: str, copy: bool) -> list[np.ndarray]:
        if self._device.type == "cuda":  # Offloaded moments may still be on their way to the host.
            torch.cuda.synchronize(self._device)
        return [vector.to(_HOST, copy=copy).numpy() for vector in self._vectors(part)]

    def _write_vectors(self, part: str, vectors: Iterator[np.ndarray]) -> None:
        for destination in self._vectors(part):
            destination.copy_(from_host(next(vectors)))

    def _vectors(self, part: str) -> tuple[Tensor, ...]:
        sizes = self._layout.sizes
        return self.buffer(part)[: sum(sizes)].split(sizes)

    def _named_views(self, part: str) -> list[dict[str, Tensor]]:
        named_views = []
        for shapes, vector in zip(self._layout.shapes, self._vectors(part)):
            pieces = vector.tensor_split(split_points(shapes))
            named_views.append({name: piece.view(shapes[name]) for name, piece in zip(shapes, pieces)})
        return named_views
