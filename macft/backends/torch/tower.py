"""`Tower` on torch: transformers' own tower and projector, with macft's linear layers and attention in them."""

import copy
import gc
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModel, PreTrainedModel

from macft.adapters.adapter import MAGNITUDE, A, Adapter, B, Tensors
from macft.backends.devices import Device
from macft.backends.refusals import library_errors, refusal
from macft.backends.torch.arrays import to_host, upload
from macft.backends.torch.builder import compute_buffers, move_buffers
from macft.backends.torch.device import MemoryTracker, on_device, release_freed
from macft.backends.torch.layers.vision import FUSED_ATTENTION, PLAIN_ATTENTION, PatchProjection, TowerLinear
from macft.backends.tower import Tower, fuses_attention
from macft.models.spec import ModelSpec
from macft.models.vision.tiles import Tile
from macft.models.vision.weights import read_tower
from macft.models.weights.store import Weights


class TorchTower(Tower):
    """Holds the modules under transformers' names, in a parent that has nothing else."""

    def __init__(self, weights: Weights, device: Device, is_alone: bool) -> None:
        super().__init__(weights, device, is_alone)
        self._torch_device = torch.device(device.name)
        self._dtype = getattr(torch, device.activation_dtype)
        self._model = nn.Module()
        self._trained: dict[str, Tensor] = {}
        self._recomputes = False
        self._memory = MemoryTracker(self._torch_device, device.budget) if is_alone else None
        try:
            with on_device(self._torch_device):
                self._build(weights.spec)
                self._load(weights)
        except BaseException:
            self.close()
            raise

    def _build(self, spec: ModelSpec) -> None:
        vision = self._vision
        config = copy.deepcopy(spec.full_config)
        config.audio_config = None
        config.vision_config.vision_use_head = False  # SigLIP's pooled output is never read.
        with library_errors(spec, "torch", "building its vision tower"):
            with torch.device("meta"):
                whole_model = AutoModel.from_config(config, dtype=torch.float32, attn_implementation="eager")
            self._model.model = nn.Module()
            for name in vision.modules:
                self._model.set_submodule(name, whole_model.get_submodule(name.removeprefix("model.")))
            tower = self._model.get_submodule(vision.tower)
            assert isinstance(tower, PreTrainedModel)
            compute_buffers(tower)
        move_buffers(tower, self._device.name)
        is_fused = fuses_attention(self._device, self._shapes)
        tower.config._attn_implementation = FUSED_ATTENTION if is_fused else PLAIN_ATTENTION
        self._model.eval()
        for name in self._shapes.blocks:
            block = self._model.get_submodule(name)
            block.forward = partial(self._run_block, block.forward)

    def _load(self, weights: Weights) -> None:
        if self._model.state_dict().keys() != self._shapes.tensors.keys():
            raise refusal(weights.spec, "torch", "this version of transformers builds its vision tower otherwise")
        tensors = {name: upload(values, self._torch_device, self._dtype) for name, values in read_tower(weights)}
        self._model.load_state_dict(tensors, assign=True)
        self._model.requires_grad_(False)
        for name, module in list(self._model.named_modules()):
            if isinstance(module, nn.Linear):
                self._model.set_submodule(name, TowerLinear(module.weight, module.bias))
            elif isinstance(module, nn.Conv2d | nn.Conv3d):
                self._model.set_submodule(name, PatchProjection(module.weight, module.bias))

    def _run_block(self, forward: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        if self._memory:
            self._memory.sample()
        if self._recomputes and torch.is_grad_enabled():
            return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
        return forward(*args, **kwargs)

    def set_adapter(self, adapter: Adapter) -> None:
        with on_device(self._torch_device):
            trained = {name: upload(values, self._torch_device) for name, values in adapter.tensors.items()}
            self._trained = {name: values.requires_grad_() for name, values in trained.items()}
            for name in self._shapes.linears:
                layer = self._model.get_submodule(name)
                assert isinstance(layer, TowerLinear)
                lora_a, lora_b, magnitude = (trained.get(f"{name}.{part}") for part in (A, B, MAGNITUDE))
                layer.set_update(lora_a, lora_b, adapter.scales.get(name, 0.0), magnitude)

    def take_gradient(self) -> Tensors:
        gradient = {}
        for name, tensor in self._trained.items():
            if tensor.grad is not None:
                gradient[name] = to_host(tensor.grad)
                tensor.grad = None
        return gradient

    def peak_memory(self) -> int:
        assert self._memory
        return self._memory.take_peak()

    def close(self) -> None:
        self._model = nn.Module()
        self._trained = {}
        gc.collect()  # Each block refers to itself, through its `forward`.
        if self._memory:
            self._memory.close()
            self._memory = None
        else:
            release_freed(self._torch_device)

    def _encode_tile(self, tile: Tile) -> np.ndarray:
        with on_device(self._torch_device):
            return to_host(self._forward(tile))

    def _backward_tile(self, tile: Tile, grad: np.ndarray, recompute: bool) -> None:
        self._recomputes = recompute
        with on_device(self._torch_device), torch.enable_grad():
            self._forward(tile).backward(upload(grad, self._torch_device, self._dtype))

    def _forward(self, tile: Tile) -> Tensor:
        """Returns (tokens, 1 + deepstack_layers, hidden_size)."""
        vision = self._vision
        tower = self._model.get_submodule(vision.tower)
        pixel_values = upload(tile.pixel_values, self._torch_device)
        if vision.kind == "qwen":
            grid = upload(np.array([[1, tile.rows, tile.columns]]), self._torch_device)
            output = tower(pixel_values, grid_thw=grid)
            return torch.stack([output.pooler_output, *output.get("deepstack_features", ())], dim=1)
        if vision.kind == "gemma4":
            columns_and_rows = upload(tile.coordinates[None, :, ::-1], self._torch_device)
            output = tower(pixel_values[None], pixel_position_ids=columns_and_rows)
        else:
            output = tower(pixel_values[None].to(self._dtype))
        features = self._model.get_submodule(str(vision.projector))(output.last_hidden_state)
        return features.reshape(-1, 1, features.shape[-1])
