"""The trained tensors, their gradient and Adam's moments, each as one flat float32 buffer."""

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from macft.adapters.adapter import Tensors
from macft.backends.devices import Device, FastPath
from macft.backends.model_runner import ADAM_BETAS, ADAM_EPSILON, Update
from macft.backends.parameters import Parameters, cuts
from macft.backends.torch.arrays import from_host

_ROW = 1024
_OFFLOADED_AT_ONCE = 1 << 22
_HOST = torch.device("cpu")


class Optimizer:
    def __init__(self, parameters: Parameters, tensors: Tensors, device: Device) -> None:
        self._parameters, self._is_fused = parameters, device.uses(FastPath.FUSED_OPTIMIZER)
        self._device = self._moments_device = torch.device(device.name)
        self._buffers: dict[str, Tensor] = {}
        self.restore("weights", tensors)
        self.weights = [{name: nn.Parameter(view) for name, view in views.items()} for views in self._views("weights")]
        """For each block and then the head, its tensors by name."""

    def buffer(self, part: str) -> Tensor:
        """Made on first use, so that a model that only answers holds no gradient."""
        if part not in self._buffers:
            size = (sum(self._parameters.sizes) // _ROW + 1) * _ROW
            device = self._device if part in ("weights", "gradient") else self._moments_device
            pinned = device != self._device
            self._buffers[part] = torch.zeros(size, dtype=torch.float32, device=device, pin_memory=pinned)
        return self._buffers[part]

    def place_moments(self, offload: bool) -> None:
        self._moments_device = _HOST if offload else self._device
        for part in {"exp_avg", "exp_avg_sq"} & self._buffers.keys():
            if (held := self._buffers[part]).device != self._moments_device:
                del self._buffers[part]
                self.buffer(part).copy_(held)

    def prepare(self) -> None:
        """Claims all of training's lasting memory, so that the first micro-batch meets it."""
        for weights, views in zip(self.weights, self._views("gradient")):
            for name, view in views.items():
                weights[name].grad = view  # Autograd adds to it in place.
        for part in ("exp_avg", "exp_avg_sq"):
            self.buffer(part)

    def clear(self) -> None:
        if "gradient" in self._buffers:
            self._buffers["gradient"].zero_()

    def norm(self) -> float:
        # In two stages, since a CPU would add millions of squares in one float32.
        return float(self.buffer("gradient").view(-1, _ROW).norm(dim=1).norm())

    def update(self, update: Update) -> None:
        gradient = self.buffer("gradient").mul_(update.gradient_factor)
        size = len(gradient) if self._moments_device == self._device else _OFFLOADED_AT_ONCE
        pieces = (self.buffer(part).split(size) for part in ("weights", "gradient", "exp_avg", "exp_avg_sq"))
        for weights, grad, *stored in zip(*pieces):
            exp_avg, exp_avg_sq = (moment.to(self._device, non_blocking=True) for moment in stored)
            counter = self._device if self._is_fused else _HOST
            done = torch.full((), update.number - 1, dtype=torch.float32, device=counter)
            adamw(
                [weights], [grad], [exp_avg], [exp_avg_sq], [], [done], fused=self._is_fused, foreach=False,
                amsgrad=False, maximize=False, beta1=ADAM_BETAS[0], beta2=ADAM_BETAS[1], eps=ADAM_EPSILON,
                lr=update.learning_rate, weight_decay=update.weight_decay,
            )  # fmt: skip
            for home, moment in zip(stored, (exp_avg, exp_avg_sq)):
                if home is not moment:
                    home.copy_(moment, non_blocking=True)
        gradient.zero_()

    def state(self, part: str, copy: bool = True) -> Tensors:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return self._parameters.tensors([vector.to(_HOST, copy=copy).numpy() for vector in self._vectors(part)])

    def restore(self, part: str, tensors: Tensors) -> None:
        for index, vector in enumerate(self._vectors(part)):
            vector.copy_(from_host(self._parameters.vector(index, tensors)))

    def _vectors(self, part: str) -> tuple[Tensor, ...]:
        return self.buffer(part)[: sum(self._parameters.sizes)].split(self._parameters.sizes)

    def _views(self, part: str) -> list[dict[str, Tensor]]:
        return [
            {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), vector.tensor_split(cuts(shapes)))}
            for shapes, vector in zip(self._parameters.shapes, self._vectors(part))
        ]
