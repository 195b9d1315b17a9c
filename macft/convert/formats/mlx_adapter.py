"""`--to mlx-adapter`: an adapter for mlx-lm.

mlx-lm has one rank and one scale for the whole adapter, and adapts the same layers in each of its last blocks. So a
smaller rank is padded with zeros, a missing layer is all zeros, and each layer's scale is folded into its B.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from macft.adapters.adapter import MAGNITUDE, A, B, Tensors
from macft.adapters.reading import CONFIG, MLX_WEIGHTS, mlx_halves
from macft.adapters.writing import base_keys, write_companions
from macft.convert.formats.base import AdapterFormat, has_config_and_weights
from macft.convert.formats.mlx_model import (
    MLX_LM,
    check_mlx_lm_can_run,
    difference_that_the_check_would_see,
    generating_statement,
)
from macft.convert.formats.usage import UsageContext
from macft.convert.request import ExportRequest
from macft.convert.tower import adapted_tower_modules
from macft.errors import MacftError
from macft.files import write_json
from macft.models.blocks import Block
from macft.models.weights.published_layout import half_of
from macft.models.weights.quantization import as_float32
from macft.models.weights.tensor_files import write_tensors
from macft.notices import notice

_IGNORED_HEAD = "mlx-lm ignores the base's own lm_head, since its config says that the head is tied"


class MlxAdapterFormat(AdapterFormat):
    """An adapter that `mlx_lm.load(base, adapter_path=...)` loads."""

    name = "mlx-adapter"
    library = MLX_LM
    upload_globs = (CONFIG, MLX_WEIGHTS)
    written_files = r"adapters\.safetensors|adapter_config\.json"

    def write(self, request: ExportRequest, folder: Path) -> None:
        source = request.source
        check_mlx_lm_can_run(source)
        _check_is_plain_lora(request)
        settings = _shared_settings(request)
        layout = source.model.spec.mlx_layout

        tensors: Tensors = {}
        keys: list[str] = []  # The adapted layers, by mlx-lm's names within a block.
        for block in settings.blocks:
            for path, lora in _block_loras(request, block, settings):
                mlx_module = layout.mlx_module(f"{block.prefix}.{path}")
                tensors |= lora.mlx_tensors(mlx_module)
                key = mlx_module.removeprefix(f"{layout.mlx_module(block.prefix)}.")
                if key not in keys:
                    keys.append(key)
        write_tensors(folder / MLX_WEIGHTS, tensors, "mlx")

        config = {
            "fine_tune_type": "dora" if settings.is_dora else "lora",
            **base_keys(source.model.files, "model"),
            "num_layers": len(settings.blocks),
            "lora_parameters": {"rank": settings.rank, "scale": settings.scale, "dropout": 0.0, "keys": keys},
        }
        write_json(folder / CONFIG, config)
        write_companions(folder, source)

    def why_library_check_is_skipped(self, request: ExportRequest) -> str | None:
        if request.base.spec.has_untied_head_despite_config:
            return _IGNORED_HEAD
        return difference_that_the_check_would_see(request.source.model.spec)

    def recognizes(self, files: Sequence[Path]) -> bool:
        return has_config_and_weights(files, CONFIG)

    def usage_snippet(self, context: UsageContext) -> str:
        imports = [
            "from huggingface_hub import snapshot_download",
            "from mlx_lm import generate, load",
            "from transformers import AutoTokenizer",
        ]
        statements = [
            f"model, _ = load({context.base_arguments()}, adapter_path=snapshot_download(repo))",
            "tokenizer = AutoTokenizer.from_pretrained(repo)",
            generating_statement(context),
        ]
        return context.python_snippet(imports, statements)


def _check_is_plain_lora(request: ExportRequest) -> None:
    """Refuses an adapter that is more than LoRA on blocks. mlx-lm reads no other tensor from it, and no tokenizer."""
    source = request.source
    if source.model.spec.family.mlx.has_text_model_only:
        raise MacftError(f"mlx-lm has no {source.model.spec.model_type}. Export to mlx, which mlx-vlm loads.")
    if adapted_tower_modules(source):
        raise MacftError("mlx-lm has no vision tower, which this adapter changes. Export to mlx, which mlx-vlm loads.")
    if source.metadata.has_images:
        notice("mlx-lm reads no images. To show this model any, export to mlx, which mlx-vlm loads.")
    if source.model.embedding_changes:
        raise MacftError(
            "mlx-lm cannot load an adapter that changes the embedding or the head. Export to mlx, which merges it."
        )
    if request.base.spec.has_untied_head_despite_config:
        notice(f"{_IGNORED_HEAD}. Export to mlx for the same outputs there.")
    if not source.adapter.scales:
        raise MacftError("mlx-lm needs LoRA on some block, and this adapter has none. Export to mlx, which merges it.")


@dataclass(frozen=True)
class _SharedSettings:
    """The settings that mlx-lm applies to every adapted block, chosen so that they cover the source's adapter."""

    blocks: Sequence[Block]
    """The lowest adapted block and all above it."""
    paths: set[str]
    """The layers that are adapted in any block, by their names within a block."""
    rank: int
    scale: float
    is_dora: bool


def _shared_settings(request: ExportRequest) -> _SharedSettings:
    """Chooses the settings, and refuses an adapter on a layer that mlx-lm stores in another shape."""
    adapter = request.source.adapter
    spec = request.source.model.spec
    blocks = spec.blocks[adapter.first_layer(spec) :]
    paths = set()
    for block in blocks:
        prefix = f"{block.prefix}."
        paths |= {module.removeprefix(prefix) for module in adapter.scales if module.startswith(prefix)}

    layout = spec.mlx_layout
    if layout.is_latent and layout.halves and layout.halves[0] in paths:
        raise MacftError("mlx-lm cannot load an adapter on kv_b_proj. Export to mlx, which merges it.")

    rank = max(adapter.rank(module) for module in adapter.scales)
    scale = max(adapter.scales.values(), key=abs) or 1.0
    return _SharedSettings(blocks, paths, rank, scale, adapter.is_dora)


@dataclass(frozen=True)
class _LayerLora:
    """One layer's LoRA at the shared rank and scale. For experts, `a` and `b` have a first axis of experts."""

    a: np.ndarray
    """(rank, inputs)"""
    b: np.ndarray
    """(outputs, rank)"""
    magnitude: np.ndarray | None
    """(outputs,), for DoRA."""

    def for_outputs(self, rows: slice) -> "_LayerLora":
        """Returns the LoRA of a layer that has only these of the outputs."""
        magnitude = None if self.magnitude is None else self.magnitude[rows]
        return _LayerLora(self.a, self.b[..., rows, :], magnitude)

    def mlx_tensors(self, mlx_module: str) -> Tensors:
        """Returns the tensors as mlx-lm stores them: transposed for a linear layer, and as they are for experts."""
        is_experts = self.a.ndim > 2
        tensors = {
            f"{mlx_module}.lora_a": self.a if is_experts else self.a.T,
            f"{mlx_module}.lora_b": self.b if is_experts else self.b.T,
        }
        if self.magnitude is not None:
            tensors[f"{mlx_module}.m"] = self.magnitude
        return tensors


def _block_loras(request: ExportRequest, block: Block, settings: _SharedSettings) -> Iterator[tuple[str, _LayerLora]]:
    """Yields the LoRA of each adapted layer of a block, by its name there. A layer that mlx-lm splits gives two."""
    spec = request.source.model.spec
    split_layers = mlx_halves(block, spec)
    for path, weight_shape in (block.linears | block.fused_experts).items():
        if path not in settings.paths:
            continue
        lora = _padded_lora(request, f"{block.prefix}.{path}", weight_shape, settings)
        if path not in split_layers:
            yield path, lora
            continue
        half_paths = split_layers[path][0]
        for index, half_path in enumerate(half_paths):
            rows = half_of(weight_shape[-2], index, interleaved=spec.family.interleaved_experts)
            yield half_path, lora.for_outputs(rows)


def _padded_lora(
    request: ExportRequest, module: str, weight_shape: tuple[int, ...], settings: _SharedSettings
) -> _LayerLora:
    """Returns a module's LoRA at the shared rank and scale. If the source has none, it is one that changes nothing."""
    adapter = request.source.adapter
    *experts, outputs, inputs = weight_shape
    a = np.zeros((*experts, settings.rank, inputs), np.float32)
    b = np.zeros((*experts, outputs, settings.rank), np.float32)
    if module in adapter.scales:
        rank = adapter.rank(module)
        relative_scale = np.float32(adapter.scales[module] / settings.scale)
        a[..., :rank, :] = adapter.tensors[f"{module}.{A}"]
        b[..., :rank] = adapter.tensors[f"{module}.{B}"] * relative_scale

    magnitude = adapter.tensors.get(f"{module}.{MAGNITUDE}")
    if settings.is_dora and magnitude is None:
        # DoRA leaves a layer as it is when the magnitudes are the norms of its rows.
        weight = as_float32(request.base.weight(f"{module}.weight"))
        magnitude = np.linalg.norm(weight, axis=1)
    return _LayerLora(a, b, magnitude)
