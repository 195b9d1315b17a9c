"""Reading adapters as PEFT and mlx-lm store them, strictly: every tensor is used, or the adapter is refused."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from macft.adapters import expert_lora
from macft.adapters.adapter import MAGNITUDE, A, Adapter, B, Tensors
from macft.adapters.embedding_formats import check_tables, take_from_mlx, take_from_peft
from macft.adapters.peft_config import check_peft_config
from macft.errors import MacftError, listing
from macft.models.architecture import Architecture
from macft.models.blocks import Block
from macft.models.embedding_changes import LM_HEAD, Tables
from macft.models.families.family import renamed
from macft.models.weights.published_layout import half_of
from macft.models.weights.tensor_files import read_tensors
from macft.notices import notice

CONFIG = "adapter_config.json"
PEFT_WEIGHTS, MLX_WEIGHTS = "adapter_model.safetensors", "adapters.safetensors"
PEFT_PREFIX = "base_model.model."


def read_adapter(folder: Path, config: dict[str, Any], architecture: Architecture) -> tuple[Adapter, Tables | None]:
    if config.get("fine_tune_type") == "full" and (folder / PEFT_WEIGHTS).is_file():
        return _read_whole(folder, config, architecture)
    if (folder / PEFT_WEIGHTS).is_file():
        adapter, tables = _read_peft(folder, config, architecture)
    elif (folder / MLX_WEIGHTS).is_file():
        adapter, tables = _read_mlx(folder, config, architecture)
    elif pickles := [path.name for path in folder.iterdir() if path.suffix in (".bin", ".pt", ".pth", ".npz")]:
        raise MacftError(
            f"{folder / pickles[0]} may be a pickled file, which macft never opens. Save it as safetensors."
        )
    else:
        raise MacftError(f"{folder} has neither {PEFT_WEIGHTS} nor {MLX_WEIGHTS}.")
    adapter = _without_idle_parts(adapter, architecture)
    if not adapter.tensors and not tables:
        raise MacftError(f"{folder} holds no tensors.")
    _check(folder, adapter, architecture)
    if tables and (problem := check_tables(tables, architecture)):
        raise MacftError(f"In {folder}, the change to the embedding or the output head {problem}.")
    return adapter, tables


def _read_whole(folder: Path, config: dict[str, Any], architecture: Architecture) -> tuple[Adapter, Tables | None]:
    """A checkpoint of full tuning."""
    tensors = {name.removeprefix(PEFT_PREFIX): value for name, value in _floats(folder / PEFT_WEIGHTS).items()}
    shapes = {
        f"{block.prefix}.{name}": own.shape for block in architecture.blocks for name, own in block.weights.items()
    }
    if wrong := [name for name in tensors if shapes.get(name, tensors[name].shape) != tensors[name].shape]:
        raise MacftError(
            f"In {folder}, {wrong[0]} has shape {tensors[wrong[0]].shape}. It was made for another base model."
        )
    tables = take_from_peft(tensors, config, architecture, lambda *_: 0.0)
    return Adapter(tensors, whole=frozenset(tensors.keys() & shapes.keys())), tables


def _without_idle_parts(adapter: Adapter, architecture: Architecture) -> Adapter:
    """PEFT's `all-linear` also adapts a vision tower, whose B stays zero in training on text."""
    outside = [module for module in adapter.scales if not module.startswith(f"{architecture.root}.")]
    idle = {module for module in outside if not np.any(adapter.tensors.get(f"{module}.{B}", 1))}
    if not idle or not architecture.mlx_layout.is_wrapped:
        return adapter
    tensors = {name: value for name, value in adapter.tensors.items() if name.rsplit(".", 2)[0] not in idle}
    return Adapter(tensors, {module: scale for module, scale in adapter.scales.items() if module not in idle})


def _read_peft(folder: Path, config: dict[str, Any], architecture: Architecture) -> tuple[Adapter, Tables | None]:
    check_peft_config(folder, config)
    stored = {_own_name(name, architecture): value for name, value in _floats(folder / PEFT_WEIGHTS).items()}
    endings = tuple(".".join(name.split(".")[-2:]) for name in config.get("target_parameters") or ())
    experts = {
        f"{block.prefix}.{path}": shape[0]
        for block in architecture.blocks
        for path, shape in block.fused_experts.items()
        if f".{path}".endswith(endings)
    }
    tensors = expert_lora.from_peft(stored, experts)

    def scale_of(module: str, found: int) -> float:
        if (rank := _for_module(config.get("rank_pattern"), module, config.get("r", 8))) != found:
            raise MacftError(f"In {folder}, {module} has rank {found}, but {CONFIG} says {rank}.")
        alpha = _for_module(config.get("alpha_pattern"), module, config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    tables = take_from_peft(tensors, config, architecture, scale_of)
    modules = [name.removesuffix(f".{A}") for name in tensors if name.endswith(A)]
    adapter = Adapter(tensors, {module: scale_of(module, tensors[f"{module}.{A}"].shape[-2]) for module in modules})
    if bool(config.get("use_dora")) != adapter.is_dora:
        raise MacftError(f"In {folder}, use_dora does not match the tensors: DoRA needs a magnitude for each layer.")
    return adapter, tables


def _own_name(name: str, architecture: Architecture) -> str:
    """An adapter may have been made by an older transformers, or on the text part of the model alone."""
    name = name.removesuffix(".weight") if name.endswith(f"{MAGNITUDE}.weight") else name
    name = renamed(name.removeprefix(PEFT_PREFIX), architecture.family.published, backward=True)
    is_on_text_part = architecture.mlx_layout.is_wrapped and name.startswith(("model.layers.", "model.embed_tokens."))
    if is_on_text_part:
        return architecture.root + name.removeprefix("model")
    # One that was made on the model without a head, as for FEATURE_EXTRACTION, lacks the first part of each name.
    with_first_part = f"{architecture.root.partition('.')[0]}.{name}"
    parts = (architecture.block_prefix(0).removesuffix("0"), architecture.embedding, architecture.family.head.dense)
    return with_first_part if with_first_part.startswith(tuple(filter(None, parts))) else name


def _for_module(patterns: dict[str, float] | None, module: str, default: float) -> float:
    """PEFT takes the first pattern that matches the end of the module's name."""
    return next((value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)


def _read_mlx(folder: Path, config: dict[str, Any], architecture: Architecture) -> tuple[Adapter, Tables | None]:
    if (kind := config.get("fine_tune_type", "dora" if config.get("use_dora") else "lora")) not in ("lora", "dora"):
        raise MacftError(f"{folder} holds {kind} weights. Have mlx-lm fuse them into a model, and use that.")
    if "scale" not in (config.get("lora_parameters") or {}):
        raise MacftError(f"{folder / CONFIG} lacks lora_parameters.scale.")
    tensors: Tensors = {}
    for name, value in _floats(folder / MLX_WEIGHTS).items():
        module, _, part = name.rpartition(".")
        if part == "m":
            name = f"{module}.{MAGNITUDE}"
        if part in ("lora_a", "lora_b"):
            name = f"{module}.{A if part == 'lora_a' else B}"
            value = np.ascontiguousarray(value.T) if value.ndim == 2 else value
        tensors[architecture.mlx_layout.own_name(name)] = value
    for block in architecture.blocks:
        for whole, (halves, size) in mlx_halves(block, architecture).items():
            _join_halves(
                tensors, f"{block.prefix}.{whole}", [f"{block.prefix}.{half}" for half in halves], size, architecture
            )
    tables = take_from_mlx(tensors, architecture, scale := _mlx_scale(folder, config))
    modules = [name.removesuffix(f".{A}") for name in tensors if name.endswith(A)]
    adapter = Adapter(tensors, dict.fromkeys(modules, scale))
    if (kind == "dora") != adapter.is_dora:
        raise MacftError(
            f"In {folder}, fine_tune_type does not match the tensors: DoRA needs a magnitude for each layer."
        )
    if adapter.head:
        raise MacftError(f"{folder} has tensors that are not LoRA matrices: {listing(adapter.head, 3)}.")
    return adapter, tables


def _mlx_scale(folder: Path, config: dict[str, Any]) -> float:
    """Until June 2024, mlx-lm multiplied `scale` by `alpha / rank`. Later configs may hold an `alpha` that is unused.

    A config is dated by its keys: `use_dora` came in mid-May 2024, and `fine_tune_type` and `num_layers` later.
    """
    parameters = config["lora_parameters"]
    scale = float(parameters["scale"])
    if "alpha" not in parameters or not parameters.get("rank") or config.keys() & {"fine_tune_type", "num_layers"}:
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


def mlx_halves(block: Block, architecture: Architecture) -> dict[str, tuple[list[str], int]]:
    """The modules that mlx-lm adapts as two, each with those and with its number of outputs."""
    found = {
        path: ([path.replace("gate_up", "gate"), path.replace("gate_up", "up")], shape[1])
        for path, shape in block.fused_experts.items()
        if path not in block.experts
    }
    if (halves := architecture.mlx_layout.halves) and not architecture.mlx_layout.is_latent:
        found[halves[0]] = list(halves[1:]), block.linears[halves[0]][0]
    return found


def _join_halves(tensors: Tensors, whole: str, halves: list[str], size: int, architecture: Architecture) -> None:
    """Halves with an A each of their own make an update of twice the rank."""
    parts = [
        (index, tensors.pop(f"{half}.{A}"), tensors.pop(f"{half}.{B}"))
        for index, half in enumerate(halves)
        if f"{half}.{A}" in tensors and f"{half}.{B}" in tensors and 2 * tensors[f"{half}.{B}"].shape[-2] == size
    ]
    if not parts:
        return
    if all(f"{half}.{MAGNITUDE}" in tensors for half in halves):
        tensors[f"{whole}.{MAGNITUDE}"] = np.concatenate([tensors.pop(f"{half}.{MAGNITUDE}") for half in halves])
    wide = []
    for index, _, b in parts:
        wide.append(np.zeros((*b.shape[:-2], size, b.shape[-1]), np.float32))
        wide[-1][..., half_of(size, index, interleaved=architecture.family.interleaved_experts), :] = b
    is_shared = np.array_equal(parts[0][1], parts[-1][1])
    tensors[f"{whole}.{A}"] = parts[0][1] if is_shared else np.concatenate([a for _, a, _ in parts], axis=-2)
    tensors[f"{whole}.{B}"] = np.sum(wide, axis=0) if is_shared else np.concatenate(wide, axis=-1)


def _floats(path: Path) -> Tensors:
    return {name: value.astype(np.float32, copy=False) for name, value in read_tensors(path).items()}


def _check(folder: Path, adapter: Adapter, architecture: Architecture) -> None:
    head = architecture.family.head
    shapes = {
        f"{block.prefix}.{path}": shape
        for block in architecture.blocks
        for path, shape in (block.linears | block.fused_experts).items()
    }
    if head.dense:  # Targeting "dense" catches BERT's pooler too.
        shapes[head.dense] = (architecture.hidden_size, architecture.hidden_size)
    head_names = {
        f"{layer}.{part}" for layer in (head.output, head.dense, head.norm) if layer for part in ("weight", "bias")
    }
    is_dora = adapter.is_dora
    for name, value in adapter.tensors.items():
        module = name.removesuffix(f".{A}").removesuffix(f".{B}").removesuffix(f".{MAGNITUDE}")
        if name.endswith(MAGNITUDE) and module in (architecture.embedding, LM_HEAD):
            raise MacftError(f"{folder} has DoRA on {module}. On the embedding and the head, only LoRA is supported.")
        if module not in shapes and name not in head_names:
            raise MacftError(
                f"{folder} has {name}, which matches nothing in this {architecture.model_type} model that macft adapts."
            )
        if not np.isfinite(value).all():
            raise MacftError(f"In {folder}, {name} holds NaN or infinity: its training had diverged.")
        if module in shapes:
            if any(f"{module}.{part}" not in adapter.tensors for part in (A, B)):
                raise MacftError(f"{folder} has only one of the two matrices of {module}.")
            if is_dora and f"{module}.{MAGNITUDE}" not in adapter.tensors:
                raise MacftError(f"{folder} uses DoRA, and has no magnitude for {module}.")
            (*stack, outputs, inputs), rank = shapes[module], adapter.rank(module)
            wanted = {A: (*stack, rank, inputs), B: (*stack, outputs, rank), MAGNITUDE: (outputs,)}
            if value.shape != wanted.get(name.removeprefix(f"{module}.")):
                raise MacftError(f"In {folder}, {name} has shape {value.shape}. It was made for another base model.")
