"""An adapter's tensors on a torch device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from macft.adapters.adapter import MAGNITUDE, A, Adapter, B
from macft.backends.load_spec import LoadSpec
from macft.backends.model import DeviceAdapter
from macft.backends.torch.blocks import BlockForward, BlockOutput, lora_layer
from macft.backends.torch.optimizer import TorchAdamW
from macft.models.blocks import FLOAT32_TENSORS


class TorchAdapter(DeviceAdapter[Tensor]):
    """Holds the trained parameters, and attaches them to the model's layers."""

    optimizer: TorchAdamW

    def __init__(self, adapter: Adapter, load_spec: LoadSpec) -> None:
        super().__init__(adapter, load_spec)
        self.optimizer = TorchAdamW(self.layout, adapter.tensors, load_spec.device)
        self._spec = load_spec.weights.spec
        self._device = load_spec.device
        self._dora_norms: dict[tuple[int, str], Tensor] = {}
        """By block and layer."""
        self._blocks_with_fresh_norms: set[int] = set()

    def tensors(self, index: int) -> dict[str, nn.Parameter]:
        return self.optimizer.parameters[index]

    def attach(self, blocks: list[nn.Module]) -> None:
        """Gives every linear layer this adapter's tensors, or none, in the place of any that it had."""
        interleaved = self._spec.family.interleaved_experts
        for index, (module, block_spec) in enumerate(zip(blocks, self._spec.blocks)):
            trained = self.tensors(index)
            for path in block_spec.matrices:
                layer = lora_layer(module, path)
                lora_path, layer.lora_outputs = block_spec.adapted_as(path, interleaved=interleaved)
                layer.lora_a = trained.get(f"{lora_path}.{A}")
                layer.lora_b = trained.get(f"{lora_path}.{B}")
                layer.magnitude = trained.get(f"{lora_path}.{MAGNITUDE}")
                layer.scale = self.layout.lora_scales[index].get(lora_path, 0.0)
                if layer.magnitude is not None:
                    unset_norms = torch.empty_like(layer.magnitude.data)
                    layer.dora_norms = self._dora_norms.setdefault((index, path), unset_norms)

    def invalidate_dora_norms(self) -> None:
        self._blocks_with_fresh_norms.clear()

    @torch.no_grad()
    def update_dora_norms(self, index: int, block: nn.Module) -> None:
        """Computes a block's norms if the weights have changed. It writes in place, since a CUDA graph reads them."""
        if index in self._blocks_with_fresh_norms or not self._dora_norms:
            return
        for path in self.layout.lora_scales[index]:
            layer = lora_layer(block, path)
            assert layer.lora_a is not None and layer.lora_b is not None and layer.dora_norms is not None
            layer.dora_norms.copy_(layer.row_norms(layer.lora_a, layer.lora_b, layer.scale))
        self._blocks_with_fresh_norms.add(index)

    def run_fully_trained(
        self, index: int, forward: BlockForward, block: nn.Module, *args: object, **kwargs: object
    ) -> BlockOutput:
        """Runs a block that full fine-tuning trains. Its float32 weights are cast anew for each call."""
        with self._using_fully_trained(index, block):
            return forward(block, *args, **kwargs)

    @contextmanager
    def _using_fully_trained(self, index: int, block: nn.Module) -> Iterator[None]:
        originals = []
        for name in self.layout.fully_trained[index]:
            path, _, part = name.rpartition(".")
            owner = block.get_submodule(path)
            # `setattr` would refuse a tensor with a graph behind it in the place of a parameter.
            storage: dict = owner._parameters if part in owner._parameters else owner._buffers
            originals.append((storage, part, storage[part]))
            storage[part] = self.tensors(index)[name].to(self._compute_dtype(index, path, part))
        try:
            yield
        finally:
            for storage, part, frozen in originals:
                storage[part] = frozen

    def _compute_dtype(self, index: int, path: str, part: str) -> torch.dtype:
        if part in FLOAT32_TENSORS:
            return torch.float32
        if part == "weight" and path in self._spec.blocks[index].matrices:
            return getattr(torch, self._device.dtype)
        return getattr(torch, self._device.activation_dtype)
