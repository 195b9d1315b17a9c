"""The chat template that an export carries, and the tokens at which its answers end."""

from pathlib import Path

from macft.adapters.source import Source
from macft.data.chat.chat_template import ChatTemplate
from macft.data.chat.template_choice import TemplateChoice, has_chat_template
from macft.files import read_json, write_json
from macft.models.tokenization.loading import has_tokenizer


def chat_template(source: Source) -> ChatTemplate | None:
    return TemplateChoice(source.model).template if has_chat_template(source) else None


def stop_tokens(source: Source) -> list[int]:
    template = chat_template(source)
    return sorted(template.stops if template else source.model.tokenizer.model_stops)


def write_generation_config(source: Source, folder: Path) -> None:
    stored = source.model.files.folder / "generation_config.json"
    config = read_json(stored) if stored.is_file() else {}
    config.pop("_from_model_config", None)
    if has_tokenizer(source.model.tokenizer_folder):
        config["eos_token_id"] = stop_tokens(source)
    write_json(folder / "generation_config.json", config)
