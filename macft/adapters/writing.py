"""Writing a source as a PEFT adapter."""

from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from macft.adapters import embedding_formats, expert_lora
from macft.adapters.classifier_head import head_layers
from macft.adapters.embedding_formats import PeftEmbeddings
from macft.adapters.metadata import metadata_record
from macft.adapters.reading import CONFIG, PEFT_PREFIX, PEFT_WEIGHTS
from macft.adapters.source import Source
from macft.files import write_json
from macft.json_types import JsonObject
from macft.models.hub import ModelFiles
from macft.models.sentence_modules.writing import write_sentence_modules
from macft.models.tokenization.loading import has_tokenizer
from macft.models.vision.processor_files import write_processor_files
from macft.models.weights.tensor_files import write_tensors
from macft.ownership.records import METADATA

_ROUNDING_ERROR = 1e-9  # `alpha / rank * rank` is this near to alpha.


def write_adapter(folder: Path, source: Source, dropout: float = 0.0) -> None:
    """Writes a PEFT adapter, with its tokenizer, chat template and macft.json, into an existing folder."""
    source = source.with_token_rows_in_model()
    model = source.model
    embeddings = PeftEmbeddings()
    if model.embedding_changes:
        embeddings = embedding_formats.to_peft(model.embedding_changes, model.as_published.spec)

    tensors = expert_lora.to_peft(source.adapter.tensors) | embeddings.tensors
    by_peft_name = {PEFT_PREFIX + _peft_name(source, name): np.asarray(values) for name, values in tensors.items()}
    write_tensors(folder / PEFT_WEIGHTS, by_peft_name)
    write_json(folder / CONFIG, _adapter_config(source, embeddings, dropout))
    write_companions(folder, source)
    if source.metadata.has_images:
        write_processor(folder, source)


def write_companions(folder: Path, source: Source) -> None:
    """Writes the files that go with an adapter or a model: macft.json, the tokenizer and the chat template."""
    write_json(folder / METADATA, metadata_record(source.metadata))
    if source.metadata.sentence_modules:
        write_sentence_modules(folder, source.metadata.sentence_modules)
    if has_tokenizer(source.model.tokenizer_folder):
        tokenizer = source.model.tokenizer
        with tokenizer.set_up_for_pairs(source.metadata.max_length) if source.metadata.has_pairs else nullcontext():
            tokenizer.save(folder, source.chat_template, source.metadata.pad_token_id)


def write_processor(folder: Path, source: Source) -> None:
    """Writes the files from which transformers prepares images, as nearly as it can as the source's run did."""
    vision = source.model.spec.vision
    assert vision
    write_processor_files(source.model.files.folder, folder, vision, source.metadata.image_size)


def base_keys(files: ModelFiles, name_key: str) -> dict[str, str]:
    """Returns the keys by which an adapter's config names its base. PEFT and mlx-lm differ in the `name_key`."""
    keys = {name_key: files.plain_name}
    if files.revision:
        keys["revision"] = files.revision
    return keys


def _peft_name(source: Source, name: str) -> str:
    """Returns PEFT's name for a module or a tensor."""
    if source.output.names.auto_class or source.adapter.fully_trained:
        return name
    # A model with no head is loaded by `AutoModel`, whose names lack the first part.
    first_part, _, _ = source.model.spec.root.partition(".")
    return name.removeprefix(f"{first_part}.")


def _adapter_config(source: Source, embeddings: PeftEmbeddings, dropout: float) -> JsonObject:
    config: JsonObject = {"fine_tune_type": "full"}
    if not source.adapter.fully_trained:
        config = _lora_config(source, embeddings, dropout)
    config |= base_keys(source.model.files, "base_model_name_or_path")
    if embeddings.trainable_token_indices:
        config["trainable_token_indices"] = embeddings.trainable_token_indices

    modules_to_save: list[str] = []
    if source.output.has_classifier_head:
        modules_to_save += head_layers(source.model.spec, source.output).saved_modules
    modules_to_save += embeddings.modules_to_save
    config["modules_to_save"] = modules_to_save or None
    return config


def _lora_config(source: Source, embeddings: PeftEmbeddings, dropout: float) -> JsonObject:
    adapter = source.adapter
    ranks = {module: adapter.rank(module) for module in adapter.scales} | embeddings.ranks
    scales = adapter.scales | embeddings.scales
    alphas = {module: _int_if_near(scales[module] * rank) for module, rank in ranks.items()}
    usual_rank, rank_pattern = _usual_value_and_exceptions(source, ranks)
    usual_alpha, alpha_pattern = _usual_value_and_exceptions(source, alphas)
    target_modules = [*_target_modules(source), *embeddings.ranks]

    config = {
        "peft_type": "LORA",
        "task_type": source.output.names.peft_task_type,
        "r": usual_rank,
        "lora_alpha": usual_alpha,
        "lora_dropout": dropout,
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
        "target_modules": [_peft_name(source, module) for module in target_modules],
        "bias": "none",
        "inference_mode": True,
    }
    experts = [module for module in adapter.scales if adapter.adapts_experts(module)]
    if experts:
        config["target_parameters"] = [_peft_name(source, module) for module in sorted(experts)]
    if source.model.spec.family.transposed:
        config["fan_in_fan_out"] = True
    if adapter.is_dora:
        config["use_dora"] = True
    return config


def _usual_value_and_exceptions(source: Source, by_module: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    """Returns the most common value, and a pattern that gives PEFT the value of each module that has another."""
    usual, _ = Counter(by_module.values()).most_common(1)[0]
    pattern = {_peft_name(source, module): value for module, value in by_module.items() if value != usual}
    return usual, pattern


def _target_modules(source: Source) -> list[str]:
    """Returns short names where they select exactly the adapted modules, since serving tools expect those."""
    spec = source.model.spec
    adapter = source.adapter
    modules = sorted(module for module in adapter.scales if not adapter.adapts_experts(module))

    # Short names would also select layers of a head or a vision tower, and PEFT takes some to mean the experts.
    has_other_layers = spec.family.is_encoder or spec.is_multimodal or not spec.family.verified
    if has_other_layers or any(block.experts for block in spec.blocks):
        return modules

    short_names = list(dict.fromkeys(_short_name(module) for module in modules))
    num_selected = 0
    for block in spec.blocks:
        num_selected += sum(_short_name(path) in short_names for path in block.linears)
    return short_names if num_selected == len(modules) else modules


def _short_name(module: str) -> str:
    return module.rpartition(".")[2]


def _int_if_near(number: float) -> float:
    if abs(number - round(number)) < _ROUNDING_ERROR:
        return round(number)
    return number
