"""`Tower` on MLX."""

from contextlib import AbstractContextManager
from dataclasses import replace

import mlx.core as mx
import numpy as np

from macft.adapters.adapter import A, Adapter, B, Tensors
from macft.backends.devices import Device
from macft.backends.mlx.arrays import Arrays, to_host, upload
from macft.backends.mlx.device import MemoryLimits, running_on
from macft.backends.mlx.vision.architecture import Architecture, Stage, State
from macft.backends.mlx.vision.checks import may_fuse_attention
from macft.backends.mlx.vision.gemma4 import Gemma4
from macft.backends.mlx.vision.layers import Layers
from macft.backends.mlx.vision.qwen import Qwen
from macft.backends.mlx.vision.siglip import Gemma3, Idefics3
from macft.backends.tower import Tower
from macft.models.vision.tiles import Tile
from macft.models.vision.weights import read_tower
from macft.models.weights.store import Weights

_ARCHITECTURES: dict[str, type[Architecture]] = {"idefics3": Idefics3, "gemma3": Gemma3, "qwen": Qwen, "gemma4": Gemma4}
# Every block allocates the same arrays, so a small cache of freed buffers serves them all.
_CACHE_SHARE_OF_THE_BUDGET = 8
_MAX_CACHE_BYTES = 512 << 20


class MlxTower(Tower):
    """Evaluates one stage at a time, since MLX frees memory only where its lazy graph is evaluated."""

    def __init__(self, weights: Weights, device: Device, is_alone: bool) -> None:
        super().__init__(weights, device, is_alone)
        self._dtype = getattr(mx, device.activation_dtype)
        self._gradient: Arrays = {}
        self._layers = Layers({}, may_fuse_attention(device, self._shapes))
        self._limits = None
        if is_alone:
            self._limits = MemoryLimits(device)
            mx.set_cache_limit(min(device.budget // _CACHE_SHARE_OF_THE_BUDGET, _MAX_CACHE_BYTES))
            mx.reset_peak_memory()
        try:
            with self._on_device():
                for name, values in read_tower(weights):
                    self._layers.weights[name] = upload(values, self._dtype)
                    mx.eval(self._layers.weights[name])
        except BaseException:
            self.close()
            raise

    def set_adapter(self, adapter: Adapter) -> None:
        self._gradient = {}
        with self._on_device():
            trained = {name: upload(values) for name, values in adapter.tensors.items()}
            dora_norms = {}
            if adapter.is_dora:
                for module, scale in adapter.scales.items():
                    dora_norms[module] = self._row_norms(module, trained, scale)
        self._layers = replace(self._layers, trained=trained, lora_scales=adapter.scales, dora_norms=dora_norms)

    def _row_norms(self, module: str, trained: Arrays, scale: float) -> mx.array:
        update = (scale * trained[f"{module}.{B}"]) @ trained[f"{module}.{A}"]
        norms = mx.sqrt(mx.square(self._layers.weights[f"{module}.weight"] + update).sum(axis=1))
        mx.eval(norms)
        return norms

    def take_gradient(self) -> Tensors:
        gradient = self._gradient
        self._gradient = {}
        with self._on_device():
            return {name: to_host(gradient.pop(name)) for name in list(gradient)}

    def peak_memory(self) -> int:
        peak = max(mx.get_peak_memory(), mx.get_active_memory())
        mx.reset_peak_memory()
        return peak

    def close(self) -> None:
        self._layers = Layers({}, fuses_attention=False)
        self._gradient = {}
        mx.clear_cache()
        if self._limits:
            self._limits.close()
            self._limits = None

    def _on_device(self) -> AbstractContextManager[None]:
        return running_on(self._device, "data.image_size")

    def _stages(self, tile: Tile) -> list[Stage]:
        architecture = _ARCHITECTURES[self._vision.kind]
        return architecture(self._vision, self._shapes, tile, self._dtype).stages()

    def _encode_tile(self, tile: Tile) -> np.ndarray:
        with self._on_device():
            state: State = []
            for stage in self._stages(tile):
                state = stage.run(self._layers, state)
                mx.eval(state)
            return to_host(state[0])

    def _backward_tile(self, tile: Tile, grad: np.ndarray, recompute: bool) -> None:
        """It always recomputes, since `mx.vjp` runs a stage's forward pass itself."""
        with self._on_device():
            stages = self._stages(tile)
            inputs: list[State] = [[]]
            for stage in stages[:-1]:
                inputs.append(stage.run(self._layers, inputs[-1]))
                mx.eval(inputs[-1])
            state_grads = [upload(grad, self._dtype)]
            for stage in reversed(stages):
                state_grads = self._backward_stage(stage, inputs.pop(), state_grads)

    def _backward_stage(self, stage: Stage, state: State, output_grads: State) -> State:
        """Adds to the gradient of the stage's trained tensors, and returns the gradient w.r.t. its input."""
        trained = {}
        if stage.module:
            prefix = f"{stage.module}."
            trained = {name: values for name, values in self._layers.trained.items() if name.startswith(prefix)}
        if not trained and not state:
            return []

        def run(*arrays: mx.array) -> State:
            layers = replace(self._layers, trained=dict(zip(trained, arrays)), forward_only=False)
            return stage.run(layers, list(arrays[len(trained) :]))

        _, grads = mx.vjp(run, [*trained.values(), *state], output_grads)
        for name, grad in zip(trained, grads):
            self._gradient[name] = self._gradient.get(name, 0) + grad
        input_grads = grads[len(trained) :]
        del grads
        mx.eval(input_grads, [self._gradient[name] for name in trained])
        return input_grads
