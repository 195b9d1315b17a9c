"""An mlx-lm adapter, which has one rank and one scale, on the same layers of each of the last blocks."""

from pathlib import Path

import numpy as np

from macft.adapters.adapter import MAGNITUDE, A, B, Tensors
from macft.adapters.reading import CONFIG, MLX_WEIGHTS, mlx_halves
from macft.adapters.writing import base_keys, write_companions
from macft.convert.format import AdapterFormat
from macft.convert.mlx_model import MLX_LM, check_mlx_lm_can_run, difference_in_the_check
from macft.convert.request import Request
from macft.errors import MacftError
from macft.files import write_json
from macft.models.weights.published_layout import half_of
from macft.models.weights.quantization import as_float32
from macft.models.weights.tensor_files import write_tensors
from macft.notices import notice

_UNUSED_HEAD = "mlx-lm ignores the base's own lm_head, since its config says that the head is tied"


class MlxAdapterFormat(AdapterFormat):
    name = "mlx-adapter"
    library = MLX_LM

    def write(self, request: Request, folder: Path) -> None:
        source, adapter, architecture = request.source, request.source.adapter, request.source.model.architecture
        check_mlx_lm_can_run(source)
        if source.model.tables:  # mlx-lm takes only LoRA's tensors from an adapter, and its tokenizer from the base.
            raise MacftError("mlx-lm cannot hold an adapter that changes tokens' rows. Export to mlx, which merges it.")
        if request.base.architecture.tied != architecture.tied:
            notice(f"{_UNUSED_HEAD}. Export to mlx for the same answers there.")
        if not adapter.scales:
            raise MacftError(
                "mlx-lm needs LoRA on some block, and this adapter has none. Export to mlx, which merges it."
            )
        layout, blocks = architecture.mlx_layout, architecture.blocks[adapter.first_layer(architecture) :]
        adapted = {
            module.removeprefix(f"{block.prefix}.")
            for block in blocks
            for module in adapter.scales
            if module.startswith(f"{block.prefix}.")
        }
        if layout.is_latent and layout.halves and layout.halves[0] in adapted:
            raise MacftError("mlx-lm cannot hold an adapter on kv_b_proj. Export to mlx, which merges it.")
        rank, scale = max(map(adapter.rank, adapter.scales)), max(adapter.scales.values(), key=abs) or 1.0

        # Zeros fill out the smaller ranks and the missing layers, and each layer's own scale is folded into its B.
        tensors: Tensors = {}
        is_dora = adapter.is_dora
        keys: dict[str, None] = {}
        for block in blocks:
            halves = mlx_halves(block, architecture)
            for path, (*stack, outputs, inputs) in (block.linears | block.fused_experts).items():
                if path not in adapted:
                    continue
                a, b = np.zeros((*stack, rank, inputs), np.float32), np.zeros((*stack, outputs, rank), np.float32)
                if (module := f"{block.prefix}.{path}") in adapter.scales:
                    a[..., : adapter.rank(module), :] = adapter.tensors[f"{module}.{A}"]
                    b[..., : adapter.rank(module)] = adapter.tensors[f"{module}.{B}"] * np.float32(
                        adapter.scales[module] / scale
                    )
                for index, part in enumerate(halves[path][0] if path in halves else [path]):
                    rows = half_of(outputs, index, interleaved=architecture.family.interleaved_experts)
                    own, name = b[..., rows, :] if path in halves else b, layout.mlx_module(f"{block.prefix}.{part}")
                    tensors |= {f"{name}.lora_a": a if stack else a.T, f"{name}.lora_b": own if stack else own.T}
                    if is_dora:
                        magnitude = _magnitude(request, module)
                        tensors[f"{name}.m"] = magnitude[rows] if path in halves else magnitude
                    keys[name.removeprefix(f"{layout.mlx_module(block.prefix)}.")] = None
        write_tensors(folder / MLX_WEIGHTS, tensors, "mlx")
        parameters = {"rank": rank, "scale": scale, "dropout": 0.0, "keys": list(keys)}
        config = {
            "fine_tune_type": "dora" if is_dora else "lora",
            **base_keys(source.model.files, "model"),
            "num_layers": len(blocks),
            "lora_parameters": parameters,
        }
        write_json(folder / CONFIG, config)
        write_companions(folder, source)

    def why_library_cannot_load(self, request: Request) -> str | None:
        architecture = request.source.model.architecture
        if request.base.architecture.tied != architecture.tied:
            return _UNUSED_HEAD
        return difference_in_the_check(architecture)


def _magnitude(request: Request, module: str) -> np.ndarray:
    """A layer that only fills a gap keeps its rows' lengths."""
    own = request.source.adapter.tensors.get(f"{module}.{MAGNITUDE}")
    return np.linalg.norm(as_float32(request.base.weight(f"{module}.weight")), axis=1) if own is None else own
