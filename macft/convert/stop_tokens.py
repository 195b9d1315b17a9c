"""The chat template that an export carries, and the tokens at which its completions stop."""

from pathlib import Path

from macft.adapters.source import Source
from macft.data.chat.template import ChatTemplate
from macft.data.chat.template_choice import TemplateChoice, has_chat_template
from macft.files import read_json, write_json
from macft.models.tokenization.loading import has_tokenizer

_GENERATION_CONFIG = "generation_config.json"


def chat_template(source: Source) -> ChatTemplate | None:
    """Returns the source's chat template, or None for a model that continues plain text."""
    if not has_chat_template(source):
        return None
    return TemplateChoice(source.model).template


def stop_tokens(source: Source) -> list[int]:
    """Returns the ids of the tokens that end a completion, including the one that ends a turn of a chat."""
    template = chat_template(source)
    if template:
        return sorted(template.stops)
    return sorted(source.model.tokenizer.model_stops)


def write_generation_config(source: Source, folder: Path) -> None:
    """Writes the base's generation_config.json into `folder`, with the source's stop tokens."""
    base_file = source.model.files.folder / _GENERATION_CONFIG
    config = read_json(base_file) if base_file.is_file() else {}
    config.pop("_from_model_config", None)
    if has_tokenizer(source.model.tokenizer_folder):
        config["eos_token_id"] = stop_tokens(source)
    write_json(folder / _GENERATION_CONFIG, config)
