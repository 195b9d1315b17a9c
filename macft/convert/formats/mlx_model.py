"""`--to mlx`: a merged model for mlx-lm, and with a vision tower for mlx-vlm too, quantized if asked."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
from safetensors import safe_open

from macft.adapters.source import Source
from macft.convert.formats import mlx_vlm
from macft.convert.formats.base import Library, ModelFormat, has_config_and_weights
from macft.convert.formats.hf import HfFormat
from macft.convert.formats.usage import CHAT_ARGUMENTS, UsageContext
from macft.convert.merging import (
    cast_weight,
    merged_config,
    merged_tensors,
    merged_tower,
    write_tokenizer_and_metadata,
)
from macft.convert.quantizing.grid import Grid
from macft.convert.request import ExportRequest
from macft.convert.stop_tokens import stop_tokens, write_generation_config
from macft.convert.tower import can_read_images
from macft.convert.verification.outputs import CHECKED_TOKENS
from macft.errors import MacftError
from macft.files import write_json
from macft.json_types import JsonObject
from macft.models.portable_configs import config_for_mlx
from macft.models.spec import LM_HEAD, ModelSpec
from macft.models.tokenization.loading import has_tokenizer
from macft.models.weights.packed_formats import StoredWeight
from macft.models.weights.quantization import BITS, GROUP_SIZE, Quantized, Weight, as_float32, dequantize, quantize
from macft.models.weights.store import Weights
from macft.models.weights.tensor_files import FLOATS, list_tensors, write_shards
from macft.notices import notice

MLX_LM = Library("mlx-lm", hub_name="mlx", backend="mlx")
# The embeddings and the output head suffer most from rounding, so they get this many bits whatever was asked for.
_EMBEDDING_BITS = 8


class MlxFormat(ModelFormat):
    """A merged model that `mlx_lm.load` or `mlx_vlm.load` loads. Its files are named as those of `HfFormat` are."""

    name = "mlx"
    library = MLX_LM
    quantizations: ClassVar[Mapping[str, int | None]] = {**{str(bits): bits for bits in BITS}, "none": None}
    upload_globs = HfFormat.upload_globs
    written_files = HfFormat.written_files

    @property
    def image_library(self) -> Library:
        return mlx_vlm.MLX_VLM

    def holds_tower(self, source: Source) -> bool:
        if source.model.spec.family.mlx.has_text_model_only:  # Only mlx-vlm loads it, and that needs the tower.
            return can_read_images(source)
        return super().holds_tower(source)

    def can_hold(self, source: Source) -> bool:
        """Tells whether this source is a language model, since mlx-lm has no classifier heads and no encoders."""
        return source.has_lm_head

    def quantizes_as_in_training(self, source: Source, bits: int | None) -> bool:
        return bits == source.bits

    def check_model(self, request: ExportRequest) -> None:
        check_mlx_lm_can_run(request.source)
        if request.has_tower:
            mlx_vlm.check_mlx_vlm_can_run(request.base.spec)

    def grids(self, request: ExportRequest) -> dict[str, Grid]:
        grids = {}
        for name, stored in request.base.stored.items():
            bits = _bits_of_tensor(request, name, stored.shape)
            if bits and request.is_block_matrix(name):
                grids[name] = Grid(bits, _group_size(stored), request.dtype)
        return grids

    def write(self, request: ExportRequest, folder: Path) -> None:
        self.check_model(request)
        module_settings: dict[str, JsonObject] = {}
        write_shards(folder, _tensors(request, module_settings), "mlx")
        write_json(folder / "config.json", _config(request, module_settings))
        write_tokenizer_and_metadata(request, folder)
        write_generation_config(request.source, folder)

    def exported_weights(self, request: ExportRequest, reopened: Source) -> Weights:
        # mlx-lm holds some text models only as part of a multimodal one, where their tensors have other names.
        exported = reopened.model.spec
        spec = replace(
            request.base.spec.with_tensors(reopened.model.files.headers()),
            config_json=exported.config_json,
            config_ties_embeddings=exported.config_ties_embeddings,
        )
        return Weights.from_files(reopened.model.files, spec)

    def rounded(self, request: ExportRequest, name: str, weight: Weight) -> np.ndarray:
        copied = _with_its_codes(request, name, weight)
        if copied:
            return dequantize(copied)
        values = as_float32(weight)
        # mlx-lm stores some norms with one added, so it is that sum which gets rounded.
        shift = np.float32(request.base.spec.mlx_layout.is_shifted(name))
        if shift:
            values = values + shift
        stored = values.astype(FLOATS[request.dtype], copy=False)
        bits = _bits_of_tensor(request, name, values.shape)
        if bits:
            return dequantize(quantize(stored, bits))
        return as_float32(stored) - shift

    def why_library_check_is_skipped(self, request: ExportRequest) -> str | None:
        spec = request.source.model.spec
        if spec.family.mlx.has_text_model_only:
            return f"it has no {spec.model_type}, which is for mlx-vlm"
        return difference_that_the_check_would_see(spec)

    def why_image_check_is_skipped(self, request: ExportRequest) -> str | None:
        return difference_that_the_check_would_see(request.source.model.spec)

    def recognizes(self, files: Sequence[Path]) -> bool:
        if not has_config_and_weights(files, "config.json"):
            return False
        first_shard = next(file for file in files if file.suffix == ".safetensors")
        list_tensors(first_shard)  # This refuses a damaged file, with a better message than safetensors'.
        with safe_open(first_shard, "numpy") as shard:
            shard_metadata = shard.metadata() or {}
        return shard_metadata.get("format") == "mlx"

    def usage_snippet(self, context: UsageContext) -> str:
        if context.takes_images:
            return mlx_vlm.mlx_vlm_snippet(context)
        statements = ["model, tokenizer = load(repo)", generating_statement(context)]
        return context.python_snippet(["from mlx_lm import generate, load"], statements)


def _bits_of_tensor(request: ExportRequest, name: str, shape: tuple[int, ...]) -> int | None:
    """Returns the bits that the named tensor is quantized to, or None if it stays in floats."""
    if not request.bits or not shape or shape[-1] % GROUP_SIZE:
        return None
    if request.is_embedding_or_head(name):
        return _EMBEDDING_BITS
    is_latent_attention = request.base.spec.mlx_layout.is_latent
    if is_latent_attention and name.removesuffix(".weight").endswith("kv_b_proj"):
        return None  # mlx-lm stores half of it transposed.
    if request.is_block_matrix(name):
        return request.bits
    return None


def _group_size(stored: StoredWeight) -> int:
    """Returns MLX's usual group size, or the smaller one of a quantized base, whose values that could not hold."""
    first_row = stored.read(np.arange(1)) if stored.bits else None
    if isinstance(first_row, Quantized) and first_row.mode == "affine":
        return min(GROUP_SIZE, first_row.group_size)
    return GROUP_SIZE


def _with_its_codes(request: ExportRequest, name: str, weight: Weight) -> Quantized | None:
    """Returns a tensor as the export has it, if it keeps its codes. More bits for an embedding would add only size."""
    if not isinstance(weight, Quantized) or weight.biases is None or not request.bits:
        return None
    if name not in request.rounded and not request.is_embedding_or_head(name):
        return None
    scales = cast_weight(name, weight.scales, request.dtype)
    return replace(weight, scales=scales, biases=cast_weight(name, weight.biases, request.dtype))


def _tensors(request: ExportRequest, module_settings: dict[str, JsonObject]) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the export's tensors under mlx-lm's names, and records in `module_settings` how each is quantized."""
    for name, weight in merged_tensors(request):
        for mlx_name, stored in _with_any_tied_head(request, name, _as_stored(request, name, weight)):
            if isinstance(stored, Quantized):
                module = mlx_name.removesuffix(".weight")
                module_settings[module] = _quantization_settings(stored.bits, stored.group_size)
                yield from stored.tensors(module).items()
            else:
                yield mlx_name, stored
    if request.base.spec.family.mlx.needs_unused_tensors:
        yield from _placeholder_tensors(request)
    for name, weight in merged_tower(request):
        yield from request.base.spec.mlx_layout.to_mlx(name, cast_weight(name, weight, request.dtype))


def _with_any_tied_head(
    request: ExportRequest, name: str, weights: Iterator[tuple[str, Weight]]
) -> Iterator[tuple[str, Weight]]:
    """Passes on the weights that mlx-lm has for a tensor, and the embedding's once more if it is the head's too."""
    spec = request.base.spec
    for mlx_name, stored in weights:
        yield mlx_name, stored
        if name == f"{spec.embed_tokens}.weight" and mlx_vlm.needs_copy_of_tied_head(request):
            yield spec.mlx_layout.mlx_name(f"{LM_HEAD}.weight"), stored


def _as_stored(request: ExportRequest, name: str, weight: Weight) -> Iterator[tuple[str, Weight]]:
    """Yields the one or two weights that mlx-lm has for a merged tensor, by name and in the export's precision."""
    layout = request.base.spec.mlx_layout
    copied = _with_its_codes(request, name, weight)
    if copied:
        # Only its rows can be divided between two layers, so each of its arrays is divided alike.
        parts_by_name: defaultdict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for part, values in copied.parts.items():
            for mlx_name, rows in layout.to_mlx(name, values):
                parts_by_name[mlx_name][part] = rows
        yield from ((mlx_name, copied.with_parts(parts)) for mlx_name, parts in parts_by_name.items())
        return

    bits = _bits_of_tensor(request, name, weight.shape)
    if isinstance(weight, Quantized):
        weight = cast_weight(name, weight, request.dtype)
    for mlx_name, values in layout.to_mlx(name, np.asarray(weight)):
        values = cast_weight(name, values, request.dtype)
        yield mlx_name, quantize(values, bits) if bits else values


def _placeholder_tensors(request: ExportRequest) -> Iterator[tuple[str, np.ndarray]]:
    """Yields zeros for the tensors that a block never uses, and that mlx-lm insists on loading."""
    spec = request.base.spec
    for index, block in enumerate(spec.blocks):
        for name, weight in spec.blocks[0].weights.items():
            if spec.is_unused(name, index):
                mlx_name = spec.mlx_layout.mlx_name(f"{block.prefix}.{name}")
                yield mlx_name, np.zeros(weight.shape, FLOATS[request.dtype])


def _config(request: ExportRequest, module_settings: Mapping[str, JsonObject]) -> JsonObject:
    """Returns the export's config.json, which names each module that is not quantized as the rest are."""
    source = request.source
    config = merged_config(request, config_for_mlx(request.base.spec))
    if request.has_tower:
        mlx_vlm.add_vision_settings(config, request.base.spec)
    if request.bits:
        usual = _quantization_settings(request.bits, GROUP_SIZE)
        quantization = usual | {module: settings for module, settings in module_settings.items() if settings != usual}
        config["quantization"] = quantization
        config["quantization_config"] = quantization
    if has_tokenizer(source.model.tokenizer_folder):
        stop_ids = stop_tokens(source)
        if len(stop_ids) > 1:
            config["eos_token_id"] = stop_ids
    return config


def _quantization_settings(bits: int, group_size: int) -> JsonObject:
    return {"group_size": group_size, "bits": bits, "mode": "affine"}


def generating_statement(context: UsageContext) -> str:
    """Returns the last line of a snippet for mlx-lm, which prints a completion."""
    prompt = '"Hello"'
    if context.is_chat:
        prompt = f"tokenizer.apply_chat_template({CHAT_ARGUMENTS}, return_dict=False)"
    return f"print(generate(model, tokenizer, {prompt}, max_tokens=50))"


def check_mlx_lm_can_run(source: Source) -> None:
    """Refuses a model that mlx-lm would run wrongly, and warns of one that it runs a little differently."""
    if source.metadata.sentence_modules:
        raise MacftError("mlx-lm cannot run an embedding model. Export to peft or hf; macft embed runs on MLX.")
    if not source.has_lm_head:
        raise MacftError(
            "mlx-lm has no classifier head and no encoders. Export to peft or hf; macft predict runs on MLX."
        )
    spec = source.model.spec
    ignored_setting = _setting_that_mlx_lm_ignores(spec)
    if ignored_setting:
        raise MacftError(f"mlx-lm would ignore this model's {ignored_setting}, and answer wrongly.")
    difference = _difference_from_transformers(spec)
    if difference:
        notice(f"{difference.description}, so its outputs differ from macft's and transformers'.")


def _setting_that_mlx_lm_ignores(spec: ModelSpec) -> str | None:
    family = spec.family
    if family.mlx.activation:
        # The two forms of GELU differ by less than half precision does, so they count as the same.
        assumed_activation = family.mlx.activation.removesuffix("_tanh")
        if assumed_activation != str(spec.activation).removesuffix("_tanh"):
            return f"activation, {spec.activation}"
    for key, assumed_value in family.mlx.required_values:
        if getattr(spec.config, key) != assumed_value:
            return key
    if spec.logit_cap and spec.config.model_type == "gemma3_text":
        return "final_logit_softcapping"
    return None


@dataclass(frozen=True)
class _Difference:
    """A way in which mlx-lm computes a model otherwise than transformers does."""

    description: str
    after_tokens: int = 0
    """It shows only in sequences longer than this."""


def _difference_from_transformers(spec: ModelSpec) -> _Difference | None:
    if spec.longrope_threshold:
        return _Difference(f"mlx-lm uses longrope's long factors below {spec.longrope_threshold:,} tokens too")
    if spec.rope_parameters(0).get("truncate") is False:
        return _Difference("mlx-lm rounds the range over which yarn blends this model's frequencies")
    window = spec.smallest_window
    if window < spec.max_position_embeddings and not spec.family.mlx.has_sliding_window:
        return _Difference(f"mlx-lm ignores this model's sliding window, which matters past {window:,} tokens", window)
    return None


def difference_that_the_check_would_see(spec: ModelSpec) -> str | None:
    """Describes how mlx-lm differs from transformers on this model, if that shows on inputs as short as the check's."""
    difference = _difference_from_transformers(spec)
    if difference and difference.after_tokens < CHECKED_TOKENS:
        return difference.description
    return None
