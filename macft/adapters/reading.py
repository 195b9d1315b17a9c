"""Reading adapters as PEFT and mlx-lm store them, strictly: every tensor is used, or the adapter is refused."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from macft.adapters import embedding_formats, expert_lora
from macft.adapters.adapter import MAGNITUDE, A, Adapter, B, Tensors
from macft.adapters.peft_config import check_peft_config
from macft.errors import MacftError, listing
from macft.json_types import JsonObject
from macft.models.blocks import Block, Shapes
from macft.models.embedding_changes import EmbeddingChanges
from macft.models.families.family import renamed
from macft.models.spec import LM_HEAD, ModelSpec
from macft.models.weights.published_layout import half_of
from macft.models.weights.tensor_files import read_tensors
from macft.notices import notice

CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
MLX_WEIGHTS = "adapters.safetensors"
PEFT_PREFIX = "base_model.model."
"""PEFT begins the name of each tensor with this."""

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".npz")
# These are the defaults of PEFT's `LoraConfig`.
_PEFT_RANK = 8
_PEFT_ALPHA = 8
_MLX_PARTS = {"lora_a": A, "lora_b": B, "m": MAGNITUDE}


class StoredAdapter(NamedTuple):
    """What an adapter's files hold."""

    adapter: Adapter
    embedding_changes: EmbeddingChanges | None


def read_adapter(folder: Path, config: JsonObject, spec: ModelSpec) -> StoredAdapter:
    """Reads the adapter in `folder`, whose adapter_config.json is `config`, and checks that it fits the base."""
    if (folder / PEFT_WEIGHTS).is_file():
        if config.get("fine_tune_type") == "full":
            return _read_full_tuning_checkpoint(folder, config, spec)
        adapter, embedding_changes = _read_peft(folder, config, spec)
    elif (folder / MLX_WEIGHTS).is_file():
        adapter, embedding_changes = _read_mlx(folder, config, spec)
    else:
        raise _no_weights_error(folder)

    adapter = _without_untrained_towers(adapter, spec)
    if not adapter.tensors and not embedding_changes:
        raise MacftError(f"{folder} holds no tensors.")
    _check_tensors(folder, adapter, spec)
    if embedding_changes:
        problem = embedding_formats.find_problem(embedding_changes, spec)
        if problem:
            raise MacftError(f"In {folder}, the change to the embedding or the output head {problem}.")
    return StoredAdapter(adapter, embedding_changes)


def _no_weights_error(folder: Path) -> MacftError:
    for path in folder.iterdir():
        if path.suffix in _PICKLE_SUFFIXES:
            return MacftError(f"{path} may be a pickled file, which macft never opens. Save it as safetensors.")
    return MacftError(f"{folder} has neither {PEFT_WEIGHTS} nor {MLX_WEIGHTS}.")


def _read_float32(path: Path) -> Tensors:
    return {name: values.astype(np.float32, copy=False) for name, values in read_tensors(path).items()}


def _lora_modules(tensors: Tensors) -> list[str]:
    return [name.removesuffix(f".{A}") for name in tensors if name.endswith(A)]


def _without_untrained_towers(adapter: Adapter, spec: ModelSpec) -> Adapter:
    """Drops LoRA outside the text model whose B is zero. PEFT's `all-linear` also adapts a vision tower."""
    if not spec.is_multimodal:
        return adapter
    for module in list(adapter.scales):
        lora_b = adapter.tensors.get(f"{module}.{B}")
        has_magnitude = f"{module}.{MAGNITUDE}" in adapter.tensors  # It may have been trained while B stayed zero.
        if not module.startswith(f"{spec.root}.") and lora_b is not None and not lora_b.any() and not has_magnitude:
            adapter = adapter.without_module(module)
    return adapter


# PEFT's format.


def _read_full_tuning_checkpoint(folder: Path, config: JsonObject, spec: ModelSpec) -> StoredAdapter:
    stored = _read_float32(folder / PEFT_WEIGHTS)
    tensors = {name.removeprefix(PEFT_PREFIX): values for name, values in stored.items()}
    base_shapes: Shapes = {}
    for block in spec.blocks:
        for name, weight in block.weights.items():
            base_shapes[f"{block.prefix}.{name}"] = weight.shape
    for name, values in tensors.items():
        if name in base_shapes and values.shape != base_shapes[name]:
            raise _wrong_shape_error(folder, name, values.shape)
    # Such a checkpoint has no LoRA, so no scale is asked for.
    embedding_changes = embedding_formats.take_from_peft(tensors, config, spec, lambda _module, _rank: 0.0)
    adapter = Adapter(tensors, fully_trained=frozenset(tensors.keys() & base_shapes.keys()))
    return StoredAdapter(adapter, embedding_changes)


def _read_peft(folder: Path, config: JsonObject, spec: ModelSpec) -> StoredAdapter:
    check_peft_config(folder, config)
    stored = {_from_peft_name(name, spec): values for name, values in _read_float32(folder / PEFT_WEIGHTS).items()}
    tensors = expert_lora.from_peft(stored, _adapted_experts(config, spec))

    def scale_of(module: str, stored_rank: int) -> float:
        rank = _value_for_module(config.get("rank_pattern"), module, config.get("r", _PEFT_RANK))
        if rank != stored_rank:
            raise MacftError(f"In {folder}, {module} has rank {stored_rank}, but {CONFIG} says {rank}.")
        alpha = _value_for_module(config.get("alpha_pattern"), module, config.get("lora_alpha", _PEFT_ALPHA))
        if config.get("use_rslora"):
            return alpha / math.sqrt(rank)
        return alpha / rank

    embedding_changes = embedding_formats.take_from_peft(tensors, config, spec, scale_of)
    scales = {module: scale_of(module, tensors[f"{module}.{A}"].shape[-2]) for module in _lora_modules(tensors)}
    adapter = Adapter(tensors, scales)
    if bool(config.get("use_dora")) != adapter.is_dora:
        raise MacftError(f"In {folder}, use_dora does not match the tensors: DoRA needs a magnitude for each layer.")
    return StoredAdapter(adapter, embedding_changes)


def _adapted_experts(config: JsonObject, spec: ModelSpec) -> dict[str, int]:
    """Returns the number of experts in each projection that `target_parameters` names."""
    # The last two parts of a name, such as `experts.down_proj`, are the same in every version of transformers.
    endings = tuple(".".join(name.split(".")[-2:]) for name in config.get("target_parameters") or ())
    expert_counts = {}
    for block in spec.blocks:
        for path, (num_experts, _, _) in block.fused_experts.items():
            if f".{path}".endswith(endings):
                expert_counts[f"{block.prefix}.{path}"] = num_experts
    return expert_counts


def _from_peft_name(name: str, spec: ModelSpec) -> str:
    """Returns macft's name for a PEFT adapter's tensor. An older transformers or PEFT may have named it."""
    if name.endswith(f"{MAGNITUDE}.weight"):
        name = name.removesuffix(".weight")
    name = renamed(name.removeprefix(PEFT_PREFIX), spec.family.checkpoint_names, backward=True)

    # The adapter may have been made on the text part of the model alone.
    if spec.is_multimodal and name.startswith(("model.layers.", "model.embed_tokens.")):
        return spec.root + name.removeprefix("model")

    # One that was made on the model without a head, as for FEATURE_EXTRACTION, lacks the first part of each name.
    first_part, _, _ = spec.root.partition(".")
    with_first_part = f"{first_part}.{name}"
    for prefix in (spec.layers_prefix, spec.embed_tokens, spec.family.head.dense):
        if prefix and with_first_part.startswith(prefix):
            return with_first_part
    return name


def _value_for_module(patterns: dict[str, float] | None, module: str, default: float) -> float:
    """Looks a module up in `rank_pattern` or `alpha_pattern`. PEFT takes the first that matches its name's end."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return default


# mlx-lm's format.


class MlxHalves(NamedTuple):
    """The two modules that mlx-lm adapts in the place of one of PEFT's."""

    paths: list[str]
    """Their names within the block."""
    outputs: int
    """The number of outputs that they have together."""


def mlx_halves(block: Block, spec: ModelSpec) -> dict[str, MlxHalves]:
    """Returns the block's modules that mlx-lm adapts as two."""
    halves = {}
    for path, (_, outputs, _) in block.fused_experts.items():
        if path not in block.experts:
            halves[path] = MlxHalves([path.replace("gate_up", "gate"), path.replace("gate_up", "up")], outputs)
    split = spec.mlx_layout.halves
    if split and not spec.mlx_layout.is_latent:
        outputs, _ = block.linears[split.fused]
        halves[split.fused] = MlxHalves([split.first, split.second], outputs)
    return halves


def _read_mlx(folder: Path, config: JsonObject, spec: ModelSpec) -> StoredAdapter:
    # An older mlx-lm wrote `use_dora`, and no `fine_tune_type`.
    older_type = "dora" if config.get("use_dora") else "lora"
    fine_tune_type = config.get("fine_tune_type", older_type)
    if fine_tune_type not in ("lora", "dora"):
        raise MacftError(f"{folder} holds {fine_tune_type} weights. Have mlx-lm fuse them into a model, and use that.")
    if "scale" not in (config.get("lora_parameters") or {}):
        raise MacftError(f"{folder / CONFIG} lacks lora_parameters.scale.")

    tensors: Tensors = {}
    for name, values in _read_float32(folder / MLX_WEIGHTS).items():
        module, _, part = name.rpartition(".")
        if part in _MLX_PARTS:
            name = f"{module}.{_MLX_PARTS[part]}"
        if part in ("lora_a", "lora_b") and values.ndim == 2:
            values = np.ascontiguousarray(values.T)  # A linear layer's matrices are transposed, and experts' are not.
        tensors[spec.mlx_layout.transformers_name(name)] = values
    for block in spec.blocks:
        for path, halves in mlx_halves(block, spec).items():
            modules = [f"{block.prefix}.{half}" for half in halves.paths]
            _fuse_halves(tensors, f"{block.prefix}.{path}", modules, halves.outputs, spec.family.interleaved_experts)

    scale = _mlx_scale(folder, config)
    embedding_changes = embedding_formats.take_from_mlx(tensors, spec, scale)
    adapter = Adapter(tensors, dict.fromkeys(_lora_modules(tensors), scale))
    if (fine_tune_type == "dora") != adapter.is_dora:
        raise MacftError(
            f"In {folder}, fine_tune_type does not match the tensors: DoRA needs a magnitude for each layer."
        )
    if adapter.head:
        raise MacftError(f"{folder} has tensors that are not LoRA matrices: {listing(adapter.head, 3)}.")
    return StoredAdapter(adapter, embedding_changes)


def _mlx_scale(folder: Path, config: JsonObject) -> float:
    """Returns the scale with which mlx-lm trained an adapter.

    Until June 2024, mlx-lm multiplied `scale` by `alpha / rank`. Later configs may hold an `alpha` that is unused.
    A config is dated by its keys: `use_dora` came in mid-May 2024, and `fine_tune_type` and `num_layers` later.
    """
    parameters = config["lora_parameters"]
    scale = float(parameters["scale"])
    is_recent = "fine_tune_type" in config or "num_layers" in config
    if is_recent or "alpha" not in parameters or not parameters.get("rank"):
        return scale
    old_scale = scale * float(parameters["alpha"]) / int(parameters["rank"])
    if "use_dora" not in config:
        return old_scale
    if old_scale != scale:
        notice(
            f"{folder} is read with a scale of {scale:g}, as mlx-lm has done since June 2024. If it was trained in "
            f"the weeks before that, set its lora_parameters.scale to {old_scale:g}, and remove alpha."
        )
    return scale


def _fuse_halves(tensors: Tensors, fused: str, halves: list[str], outputs: int, interleaved: bool) -> None:
    """Replaces the LoRA of two modules with the same update on their fused module, which has `outputs` outputs."""
    all_a = []
    all_b = []  # Each has all of the fused module's outputs, with zeros for the other half's.
    for index, half in enumerate(halves):
        lora_b = tensors.get(f"{half}.{B}")
        if f"{half}.{A}" not in tensors or lora_b is None or 2 * lora_b.shape[-2] != outputs:
            continue
        *experts, _, rank = lora_b.shape
        padded_b = np.zeros((*experts, outputs, rank), np.float32)
        padded_b[..., half_of(outputs, index, interleaved=interleaved), :] = tensors.pop(f"{half}.{B}")
        all_a.append(tensors.pop(f"{half}.{A}"))
        all_b.append(padded_b)
    if not all_a:
        return

    magnitude_names = [f"{half}.{MAGNITUDE}" for half in halves]
    if all(name in tensors for name in magnitude_names):
        tensors[f"{fused}.{MAGNITUDE}"] = np.concatenate([tensors.pop(name) for name in magnitude_names])
    if np.array_equal(all_a[0], all_a[-1]):
        tensors[f"{fused}.{A}"] = all_a[0]
        tensors[f"{fused}.{B}"] = np.sum(all_b, axis=0)
    else:
        # Halves that each have an A of their own make an update of twice the rank.
        tensors[f"{fused}.{A}"] = np.concatenate(all_a, axis=-2)
        tensors[f"{fused}.{B}"] = np.concatenate(all_b, axis=-1)


# Checking an adapter against its base.


def _check_tensors(folder: Path, adapter: Adapter, spec: ModelSpec) -> None:
    """Raises unless each tensor is finite, and belongs to the head or to a complete LoRA that fits its module."""
    module_shapes = _adaptable_modules(spec)
    head = spec.family.head
    head_names: set[str] = set()
    for layer in (head.output, head.dense, head.norm, spec.family.token_head.output):
        if layer:
            head_names |= {f"{layer}.weight", f"{layer}.bias"}

    is_dora = adapter.is_dora
    for name, values in adapter.tensors.items():
        module = name.removesuffix(f".{A}").removesuffix(f".{B}").removesuffix(f".{MAGNITUDE}")
        if name.endswith(MAGNITUDE) and module in (spec.embed_tokens, LM_HEAD):
            raise MacftError(f"{folder} has DoRA on {module}. On the embedding and the head, only LoRA is supported.")
        if module not in module_shapes and name not in head_names:
            raise MacftError(
                f"{folder} has {name}, which matches nothing in this {spec.model_type} model that macft adapts."
            )
        if not np.isfinite(values).all():
            raise MacftError(f"In {folder}, {name} holds NaN or infinity: its training had diverged.")
        if module not in module_shapes:
            continue

        if f"{module}.{A}" not in adapter.tensors or f"{module}.{B}" not in adapter.tensors:
            raise MacftError(f"{folder} has only one of the two matrices of {module}.")
        if is_dora and f"{module}.{MAGNITUDE}" not in adapter.tensors:
            raise MacftError(f"{folder} uses DoRA, and has no magnitude for {module}.")
        *experts, outputs, inputs = module_shapes[module]
        rank = adapter.rank(module)
        expected_shapes = {
            f"{module}.{A}": (*experts, rank, inputs),
            f"{module}.{B}": (*experts, outputs, rank),
            f"{module}.{MAGNITUDE}": (outputs,),
        }
        if values.shape != expected_shapes.get(name):
            raise _wrong_shape_error(folder, name, values.shape)


def _adaptable_modules(spec: ModelSpec) -> Shapes:
    shapes: Shapes = {}
    for block in spec.blocks:
        for path, shape in (block.linears | block.fused_experts).items():
            shapes[f"{block.prefix}.{path}"] = shape
    if spec.vision:
        shapes |= spec.tower_shapes.linears
    pooler = spec.family.head.dense
    if pooler:  # Targeting "dense" catches BERT's pooler too.
        shapes[pooler] = (spec.hidden_size, spec.hidden_size)
    return shapes


def _wrong_shape_error(folder: Path, name: str, shape: tuple[int, ...]) -> MacftError:
    return MacftError(f"In {folder}, {name} has shape {shape}. It was made for another base model.")
