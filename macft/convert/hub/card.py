"""The model card. It holds no local path and no training row, and text from the user stays inside code blocks."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from macft.adapters.metadata import AdapterMetadata
from macft.convert.formats.base import ExportFormat
from macft.convert.formats.usage import UsageContext, code_block, escaped_json
from macft.convert.hub.quantization_record import recorded_quantization
from macft.tasks.registry import stored_task

# By the recipe's `method`. An adapter from another tool has no recipe, and is taken for LoRA.
_METHOD_TAGS = {"dora": "dora", "full": "full-tuning"}
_ADAPTER_KINDS = {"dora": "A DoRA adapter", "full": "An adapter"}


def model_card(
    repo: str, export_format: ExportFormat, metadata: AdapterMetadata, base_model: str | None, files: Sequence[Path]
) -> str:
    """Returns the README.md for an upload of `files`. `base_model` is the base's Hub id, if that is known."""
    sections = [f"# {repo.rpartition('/')[2]}", _description(export_format, metadata, base_model)]
    if metadata.quantize and export_format.is_adapter:
        bits = int(metadata.quantize)
        sections.append(f"It was trained on {bits}-bit weights. On the original ones, its outputs differ a little.")

    if metadata.has_images:
        sections.append(_about_images(metadata))

    usage = UsageContext(repo, base_model or "BASE_MODEL", metadata, files)
    sections += ["## Use", export_format.usage_snippet(usage)]

    quantization = recorded_quantization(files)
    records = {
        "Labels": metadata.labels,
        "Metrics before quantization" if quantization else "Metrics": metadata.metrics,
        "Quantization": quantization,
        "Recipe": metadata.recipe,
    }
    for title, record in records.items():
        if record:
            sections += [f"## {title}", code_block("json", escaped_json(record, indent=2))]

    body = "\n\n".join(sections)
    return f"---\n{_front_matter(export_format, metadata, base_model)}---\n\n{body}\n"


def _front_matter(export_format: ExportFormat, metadata: AdapterMetadata, base_model: str | None) -> str:
    """Returns the YAML by which the Hub files the repository."""
    fields: dict[str, str | list[str]] = {}
    if base_model:
        fields["base_model"] = base_model
        fields["base_model_relation"] = "adapter" if export_format.is_adapter else "finetune"
    fields["library_name"] = export_format.library.hub_name
    fields["pipeline_tag"] = _pipeline_tag(metadata)
    method = str(metadata.recipe.get("method"))
    fields["tags"] = ["macft", _METHOD_TAGS.get(method, "lora")]
    return yaml.safe_dump(fields, sort_keys=False)


def _pipeline_tag(metadata: AdapterMetadata) -> str:
    if not metadata.has_images:
        return stored_task(metadata.task).pipeline_tag or metadata.output.names.pipeline_tag
    return "image-text-to-text" if metadata.output.has_lm_head else "image-classification"


def _about_images(metadata: AdapterMetadata) -> str:
    tower = "adapted too" if metadata.recipe.get("lora.vision") else "frozen"
    sentences = [f"It was tuned on images, with the vision tower {tower}."]
    if metadata.image_size:
        sentences.append(f"Their longest side was at most {metadata.image_size} pixels.")
    return " ".join(sentences)


def _description(export_format: ExportFormat, metadata: AdapterMetadata, base_model: str | None) -> str:
    """Returns the card's first sentence, which says what this is, what it was made from, and for which task."""
    subject = "A model made from"
    if export_format.is_adapter:
        method = str(metadata.recipe.get("method"))
        subject = _ADAPTER_KINDS.get(method, "A LoRA adapter") + " for"

    origin = "a model that is not on the Hub"
    if base_model:
        origin = f"[{base_model}](https://huggingface.co/{base_model})"
    return f"{subject} {origin}, for {stored_task(metadata.task).description}, with macft."
