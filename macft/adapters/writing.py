"""Writing a source as a PEFT adapter."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from macft.adapters import embedding_formats, expert_lora
from macft.adapters.reading import CONFIG, PEFT_PREFIX, PEFT_WEIGHTS
from macft.adapters.source import Source, metadata_record
from macft.files import write_json
from macft.models.hub import ModelFiles
from macft.models.tokenization.loading import has_tokenizer
from macft.models.weights.tensor_files import write_tensors
from macft.ownership.records import METADATA


def write_adapter(folder: Path, source: Source, dropout: float = 0.0) -> None:
    """Writes a PEFT adapter, with its tokenizer, chat template and macft.json, into an existing folder."""
    source = source.with_rows_folded()
    adapter, metadata, model = source.adapter, source.metadata, source.model
    of_tables, adapted, keys = (
        embedding_formats.to_peft(model.tables, model.as_published.architecture) if model.tables else ({}, {}, {})
    )
    stored = expert_lora.to_peft(adapter.tensors) | of_tables
    named = {PEFT_PREFIX + _peft_name(source, name): np.asarray(value) for name, value in stored.items()}
    write_tensors(folder / PEFT_WEIGHTS, named)
    own = {"fine_tune_type": "full"} if adapter.whole else _lora_config(source, adapted, dropout)
    saved = [
        *source.model.architecture.family.head.saved_modules * bool(metadata.labels),
        *keys.get("modules_to_save", ()),
    ]
    base = base_keys(model.files, "base_model_name_or_path")
    write_json(folder / CONFIG, own | base | keys | {"modules_to_save": saved or None})
    write_companions(folder, source)


def _peft_name(source: Source, name: str) -> str:
    """An encoder with no labels is loaded by `AutoModel`, whose names lack the first part."""
    has_head = source.has_lm_head or source.metadata.labels
    return name if has_head else name.removeprefix(f"{source.model.architecture.root}.")


def base_keys(files: ModelFiles, name_key: str) -> dict[str, str]:
    """How an adapter's config names its base."""
    return {name_key: files.plain_name} | ({"revision": files.revision} if files.revision else {})


def _lora_config(source: Source, on_tables: dict[str, tuple[int, float]], dropout: float) -> dict[str, Any]:
    adapter, metadata = source.adapter, source.metadata
    adapted = {module: (adapter.rank(module), scale) for module, scale in adapter.scales.items()} | on_tables
    ranks = {module: rank for module, (rank, _) in adapted.items()}
    alphas = {module: _tidy(scale * rank) for module, (rank, scale) in adapted.items()}
    rank, alpha = (Counter(values.values()).most_common(1)[0][0] for values in (ranks, alphas))
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if metadata.labels else "CAUSAL_LM" if source.has_lm_head else "FEATURE_EXTRACTION",
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": dropout,
        "rank_pattern": {_peft_name(source, module): value for module, value in ranks.items() if value != rank},
        "alpha_pattern": {_peft_name(source, module): value for module, value in alphas.items() if value != alpha},
        "target_modules": [_peft_name(source, module) for module in (*_target_modules(source), *on_tables)],
        "bias": "none",
        "inference_mode": True,
    }
    if experts := sorted(filter(adapter.adapts_experts, adapter.scales)):
        config["target_parameters"] = experts
    if source.model.architecture.family.transposed:
        config["fan_in_fan_out"] = True
    return config | ({"use_dora": True} if adapter.is_dora else {})


def write_companions(folder: Path, source: Source) -> None:
    """The tokenizer, the chat template and macft.json."""
    write_json(folder / METADATA, metadata_record(source.metadata))
    if has_tokenizer(source.model.tokenizer_folder):
        source.model.tokenizer.save(folder, source.chat_template, source.metadata.pad_token_id)


def _target_modules(source: Source) -> list[str]:
    """Short names where they select exactly the adapted modules, since serving tools expect them."""
    architecture, adapter = source.model.architecture, source.adapter
    modules = sorted(module for module in adapter.scales if not adapter.adapts_experts(module))
    short = list(dict.fromkeys(module.rpartition(".")[2] for module in modules))
    selected = [path for block in architecture.blocks for path in block.linears if path.rpartition(".")[2] in short]
    # They would also select layers of a head or a vision tower, and PEFT takes some to mean the experts.
    has_more = architecture.family.is_encoder or architecture.mlx_layout.is_wrapped or not architecture.family.verified
    has_more |= any(block.experts for block in architecture.blocks)
    return modules if has_more or len(selected) != len(modules) else short


def _tidy(number: float) -> float:
    return round(number) if abs(number - round(number)) < 1e-9 else number
