"""A base model with its adapter merged in: its tensors, one at a time, and its config."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from macft.adapters.adapter import MAGNITUDE, A, Adapter, B
from macft.adapters.writing import write_companions, write_processor
from macft.convert.request import ExportRequest
from macft.errors import MacftError
from macft.json_types import JsonObject
from macft.models.auto_classes import model_class_name
from macft.models.blocks import FLOAT32_TENSORS
from macft.models.outputs import ModelOutput
from macft.models.spec import ModelSpec
from macft.models.weights.quantization import Weight, as_float32
from macft.models.weights.store import Weights
from macft.models.weights.tensor_files import FLOATS
from macft.tasks.registry import task_for_scoring

_HEAD_TENSOR = re.compile(r"(lm_head|embed_out|score)\.")
# Tensors are cast in chunks, since a 70B model's head is 4 GiB in float32.
_VALUES_PER_CAST = 1 << 24


@dataclass(frozen=True)
class MergedWeight:
    """One of a block's tensors with the adapter merged in, which is computed only for the part that is asked for."""

    base: Weight
    adapter: Adapter
    name: str
    module: str
    """The module whose LoRA would apply to it."""
    output_rows: slice
    """Its share of that module's outputs, which is less than all only for experts."""

    def whole(self) -> Weight:
        """Returns the tensor. One that the adapter leaves alone comes as it is stored, so it may be quantized."""
        if self.module in self.adapter.scales:
            return self.values(slice(None))
        return self.adapter.tensors.get(self.name, self.base)

    def values(self, *part: slice) -> np.ndarray:
        """Returns a part of `base + scale * B @ A` in float32. DoRA scales each row to its magnitude.

        `part` is some rows, or for a stack of experts, some of those and optionally some of their rows.
        """
        adapter = self.adapter
        if self.module not in adapter.scales:
            return as_float32(self.whole()[part])
        lora_a = adapter.tensors[f"{self.module}.{A}"]
        lora_b = adapter.tensors[f"{self.module}.{B}"][..., self.output_rows, :]
        if adapter.adapts_experts(self.module):
            lora_a = lora_a[part[0]]
        merged = (lora_b[part] * np.float32(adapter.scales[self.module])) @ lora_a
        merged += as_float32(self.base[part])

        magnitude = adapter.tensors.get(f"{self.module}.{MAGNITUDE}")
        if magnitude is not None:
            row_scales = magnitude[part] / np.linalg.norm(merged, axis=1)
            merged *= row_scales[:, None]
        return merged


def merged_tensors(request: ExportRequest) -> Iterator[tuple[str, Weight]]:
    """Yields each tensor of the text model and its head, by name, with the adapter merged in.

    A matrix that calibration has rounded comes quantized, and a tensor that the adapter leaves alone as it is stored.
    """
    base = request.base
    adapter = request.source.adapter
    names = base.outside_blocks()
    if not adapter.head:
        names = names + [name for name in base.other_parts() if _HEAD_TENSOR.match(name)]
    for name in names:
        yield name, base.weight(name)
    for index in range(base.spec.num_hidden_layers):
        for name, merged in merged_block(base, adapter, index):
            yield name, request.rounded[name] if name in request.rounded else merged.whole()
    yield from adapter.head.items()


def merged_tower(request: ExportRequest) -> Iterator[tuple[str, Weight]]:
    """Yields each tensor of the vision tower and its projector with the adapter merged in, if the export has them."""
    for name in request.tower_tensors:
        yield name, merged_tower_tensor(request, name)


def merged_tower_tensor(request: ExportRequest, name: str) -> Weight:
    """Returns one of the tensors that `merged_tower` yields."""
    module = name.removesuffix(".weight")
    return MergedWeight(request.base.weight(name), request.source.adapter, name, module, slice(None)).whole()


def merged_block(base: Weights, adapter: Adapter, index: int) -> Iterator[tuple[str, MergedWeight]]:
    """Yields each tensor of one block, by its name in the model."""
    for name_in_block, weight in base.block(index):
        name = f"{base.spec.block_prefix(index)}.{name_in_block}"
        yield name, MergedWeight(weight, adapter, name, *_adapted_as(base.spec, index, name_in_block))


def changed_tensors(spec: ModelSpec, adapter: Adapter) -> dict[str, int]:
    """Returns the names of the blocks' tensors that the adapter changes, each with its block's index."""
    changed = {}
    for index, block in enumerate(spec.blocks):
        for name_in_block in block.weights:
            name = f"{block.prefix}.{name_in_block}"
            module, _ = _adapted_as(spec, index, name_in_block)
            if module in adapter.scales or name in adapter.fully_trained:
                changed[name] = index
    return changed


def _adapted_as(spec: ModelSpec, index: int, name_in_block: str) -> tuple[str, slice]:
    block = spec.blocks[index]
    path = name_in_block.removesuffix(".weight")
    module_path, output_rows = block.adapted_as(path, interleaved=spec.family.interleaved_experts)
    return f"{block.prefix}.{module_path}", output_rows


def passthrough_tensor_names(request: ExportRequest) -> list[str]:
    """Returns the base's tensors that are only copied, such as an audio tower's."""
    base = request.base
    if base.is_mlx:
        return []
    if request.source.adapter.head and not base.spec.is_multimodal:
        return []  # A classifier's head takes the place of any other.
    return sorted(name for name in set(base.other_parts()) - set(request.tower_tensors) if not _HEAD_TENSOR.match(name))


def cast_weight(name: str, weight: Weight, dtype: str) -> np.ndarray:
    """Returns a weight in the float type `dtype`, and refuses one that overflows it.

    A quantized weight is dequantized. `FLOAT32_TENSORS`, such as `A_log`, stay in float32.
    """
    if name.endswith(FLOAT32_TENSORS):
        return as_float32(weight)
    if isinstance(weight, np.ndarray) and weight.dtype == FLOATS[dtype]:
        return weight
    if not weight.shape:  # Gemma 4's tower clips by such numbers, which may be infinite.
        return np.asarray(weight).astype(FLOATS[dtype])
    result = np.empty(weight.shape, FLOATS[dtype])
    for rows in row_chunks(weight.shape, _VALUES_PER_CAST):
        with np.errstate(over="ignore"):
            result[rows] = as_float32(weight[rows])
        if not np.isfinite(result[rows]).all():
            raise MacftError(f"{name} does not fit in {dtype}. Choose another --dtype.")
    return result


def row_chunks(shape: tuple[int, ...], max_values: int) -> list[slice]:
    """Splits a tensor's first axis into slices of at most `max_values` values, or of one row if a row has more."""
    values_per_row = max(1, math.prod(shape[1:]))
    rows_per_chunk = max(1, max_values // values_per_row)
    return [slice(start, start + rows_per_chunk) for start in range(0, shape[0], rows_per_chunk)]


def merged_config(request: ExportRequest, config: JsonObject) -> JsonObject:
    """Updates the base's `config` with the export's float type, model class and labels, and returns it."""
    source = request.source
    spec = request.base.spec
    for section in (config, config.get("text_config", {})):
        section["dtype"] = request.dtype
        section["torch_dtype"] = request.dtype
    if request.has_tower:
        config["vision_config"]["dtype"] = request.dtype
        config["vision_config"].pop("torch_dtype", None)
    config.pop("auto_map", None)

    task = task_for_scoring(source.metadata)
    if source.output.has_classifier_head:
        config["architectures"] = [classifier_class(spec, source.output)]
        config.update(task.head_config())
        text_config = config.get("text_config", config)
        text_config["pad_token_id"] = source.metadata.pad_token_id
    elif source.has_lm_head:
        config["architectures"] = [_language_model_class(spec)]
    return config


def drop_audio_config(config: JsonObject) -> None:
    """Takes the audio tower out of a config, for an export without its tensors, which a loader would otherwise want."""
    if config.get("audio_config"):
        config["audio_config"] = None


def write_tokenizer_and_metadata(request: ExportRequest, folder: Path) -> None:
    """Writes a merged model's tokenizer, chat template and macft.json, and for a tower its processor's files."""
    source = replace(request.source, metadata=request.merged_metadata)
    write_companions(folder, source)
    if request.has_tower:
        write_processor(folder, source)


def lacks_classifier_class(spec: ModelSpec, output: ModelOutput) -> bool:
    """Tells whether `output` needs a classifier's head, and transformers has no such class for this model type."""
    return output.has_classifier_head and _class_name(spec, output) is None


def _class_name(spec: ModelSpec, output: ModelOutput) -> str | None:
    auto_class = output.names.auto_class
    return model_class_name(spec.model_type, auto_class) if auto_class else None


def classifier_class(spec: ModelSpec, output: ModelOutput) -> str:
    """Returns the name of transformers' class for this kind of head, and refuses a model type that has none."""
    name = _class_name(spec, output)
    if not name:
        raise MacftError(
            f"transformers has no classifier class for {spec.model_type}, so it could not load an hf export. "
            "macft predict runs this classifier."
        )
    return name


def _language_model_class(spec: ModelSpec) -> str | None:
    if spec.is_multimodal:
        multimodal_class = model_class_name(spec.model_type, "IMAGE_TEXT_TO_TEXT")
        if multimodal_class:
            return multimodal_class
    return model_class_name(spec.model_type, "CAUSAL_LM")
