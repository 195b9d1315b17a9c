"""A model's tensors with its adapter added in, one at a time."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from macft.adapters.adapter import MAGNITUDE, Adapter
from macft.convert.request import Request
from macft.errors import MacftError
from macft.models.architecture import Architecture, config_in_both_spellings
from macft.models.auto_classes import model_class_name
from macft.models.weights.quantization import Weight, as_float32
from macft.models.weights.store import Weights
from macft.tasks.classifier import Classifier
from macft.tasks.registry import task_for_scoring

_HEADS = re.compile(r"(lm_head|embed_out|score)\.")


def merged_block(base: Weights, adapter: Adapter, index: int) -> Iterator[tuple[str, Weight]]:
    """What the adapter leaves alone stays as it is stored."""
    block, interleaved = base.architecture.blocks[index], base.architecture.family.interleaved_experts
    for name, weight in base.block(index):
        path, outputs = block.adapted_as(name.removesuffix(".weight"), interleaved=interleaved)
        if f"{block.prefix}.{path}" in adapter.scales:
            total = adapter.update(f"{block.prefix}.{path}", outputs)
            total += as_float32(weight)
            if (magnitude := adapter.tensors.get(f"{block.prefix}.{path}.{MAGNITUDE}")) is not None:
                total *= (magnitude / np.linalg.norm(total, axis=1))[:, None]
            weight = total
        elif f"{block.prefix}.{name}" in adapter.whole:
            weight = adapter.tensors[f"{block.prefix}.{name}"]
        yield f"{block.prefix}.{name}", weight


def merged_tensors(request: Request) -> Iterator[tuple[str, Weight]]:
    """Those of the text model and its head."""
    base, adapter = request.base, request.source.adapter
    heads = [] if adapter.head else [name for name in base.other_parts() if _HEADS.match(name)]
    yield from ((name, base.weight(name)) for name in [*base.outside_blocks(), *heads])
    for index in range(base.architecture.num_layers):
        yield from merged_block(base, adapter, index)
    yield from adapter.head.items()


def untouched_parts(request: Request) -> list[str]:
    """Such as a vision tower. A classifier's head takes the place of any other."""
    base = request.base
    if base.is_mlx or (request.source.adapter.head and not base.architecture.mlx_layout.is_wrapped):
        return []
    return sorted(name for name in base.other_parts() if not _HEADS.match(name))


def merged_config(request: Request, config: dict[str, Any] | None = None) -> dict[str, Any]:
    source, architecture, metadata = request.source, request.base.architecture, request.source.metadata
    config = config or config_in_both_spellings(architecture)
    for part in (config, config.get("text_config", {})):
        part |= {"dtype": request.dtype, "torch_dtype": request.dtype}
    config.pop("auto_map", None)
    task = task_for_scoring(metadata)
    if isinstance(task, Classifier):
        config["architectures"] = [classifier_class(architecture)]
        config["id2label"] = {str(index): label for index, label in enumerate(task.labels)}
        config["label2id"] = {label: index for index, label in enumerate(task.labels)}
        config["problem_type"] = task.problem_type
        config.get("text_config", config)["pad_token_id"] = metadata.pad_token_id
    elif source.has_lm_head:
        config["architectures"] = [language_model_class(architecture)]
    return config


def has_classifier_class(architecture: Architecture) -> bool:
    return model_class_name(architecture.model_type, "SEQUENCE_CLASSIFICATION") is not None


def classifier_class(architecture: Architecture) -> str:
    if name := model_class_name(architecture.model_type, "SEQUENCE_CLASSIFICATION"):
        return name
    raise MacftError(
        f"transformers has no classifier class for {architecture.model_type}, so it could not load an hf export. "
        "macft predict runs this classifier."
    )


def language_model_class(architecture: Architecture) -> str | None:
    model_type = architecture.model_type
    wrapper = model_class_name(model_type, "IMAGE_TEXT_TO_TEXT") if architecture.mlx_layout.is_wrapped else None
    return wrapper or model_class_name(model_type, "CAUSAL_LM")
