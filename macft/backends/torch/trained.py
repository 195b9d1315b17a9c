"""An adapter's tensors on the device, and their places in the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from macft.adapters.adapter import MAGNITUDE, ROWS, A, Adapter, B
from macft.backends.devices import UNPACKED_AT_ONCE, Device
from macft.backends.parameters import Parameters
from macft.backends.torch.optimizer import Optimizer
from macft.models.architecture import Architecture
from macft.models.blocks import FLOAT32_TENSORS


class Trained:
    def __init__(self, adapter: Adapter, architecture: Architecture, device: Device, layers: range) -> None:
        self.adapter, self.parameters = adapter, Parameters(adapter, architecture, layers)
        self.optimizer = Optimizer(self.parameters, adapter.tensors, device)
        self._architecture, self._device = architecture, device
        self._norms: dict[tuple[int, str], Tensor] = {}
        self.measured: set[int] = set()
        """The blocks whose norms are those of the present weights."""

    def token_rows(self, module: str) -> Tensor | None:
        return self.optimizer.weights[-1].get(f"{module}.{ROWS}")

    def attach(self, blocks: list[nn.Module]) -> None:
        """Gives the linear layers and experts their matrices, in the place of any that they had."""
        interleaved = self._architecture.family.interleaved_experts
        for index, (module, block) in enumerate(zip(blocks, self._architecture.blocks)):
            weights, scales = self.optimizer.weights[index], self.parameters.scales[index]
            for path in block.matrices:
                layer: Any = module.get_submodule(path)
                adapted, layer.outputs = block.adapted_as(path, interleaved=interleaved)
                layer.a, layer.b, layer.magnitude = (weights.get(f"{adapted}.{part}") for part in (A, B, MAGNITUDE))
                layer.scale = scales.get(adapted, 0.0)
                if layer.magnitude is not None:
                    layer.norms = self._norms.setdefault((index, path), torch.empty_like(layer.magnitude.data))

    @torch.no_grad()
    def measure(self, index: int, block: nn.Module) -> None:
        """DoRA's norms, once for each state of the weights. In place, since a recorded graph reads them."""
        if index in self.measured or not self._norms:
            return
        for path in self.parameters.scales[index]:
            layer: Any = block.get_submodule(path)
            height = max(1, UNPACKED_AT_ONCE // layer.a.shape[1])
            for rows in (slice(start, start + height) for start in range(0, len(layer.norms), height)):
                weight = torch.addmm(layer.frozen.part(rows).dense().float(), layer.b[rows], layer.a, alpha=layer.scale)
                layer.norms[rows] = weight.norm(dim=1)
        self.measured.add(index)

    def with_whole_tensors(
        self, index: int, forward: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs a block that is trained in full. Its float32 weights are cast for each call."""
        matrices, held = self._architecture.blocks[index].matrices, []
        for name in self.parameters.whole[index]:
            path, _, part = name.rpartition(".")
            dtype = self._device.dtype if path in matrices and part == "weight" else self._device.activation_dtype
            owner = block.get_submodule(path)
            slots: Any = owner._parameters if part in owner._parameters else owner._buffers
            held.append((slots, part, slots[part]))
            slots[part] = self.optimizer.weights[index][name].to(
                getattr(torch, "float32" if part in FLOAT32_TENSORS else dtype)
            )
        try:
            return forward(block, *args, **kwargs)
        finally:
            for slots, part, frozen in held:
                slots[part] = frozen
