"""What a format needs in order to write the usage snippet of a model card."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from macft.adapters.metadata import AdapterMetadata
from macft.adapters.reading import CONFIG
from macft.files import read_json
from macft.json_types import JsonObject
from macft.models.vision.processor_files import PROCESSOR_FILES

CHAT_ARGUMENTS = '[{"role": "user", "content": "Hello"}], add_generation_prompt=True'
"""The arguments that a snippet gives to `tokenizer.apply_chat_template`."""
IMAGE_FILE = "picture.jpg"
IMAGE_QUESTION = "Describe this image."


@dataclass(frozen=True)
class UsageContext:
    """The upload that a snippet is to load."""

    repo: str
    base_model: str
    """The base model's Hub id, or a placeholder if that is not known."""
    metadata: AdapterMetadata
    files: Sequence[Path]

    @property
    def is_chat(self) -> bool:
        """Whether a prompt should go through the chat template."""
        has_template = any(file.name == "chat_template.jinja" for file in self.files)
        return has_template and self.metadata.chat is not False

    @property
    def takes_images(self) -> bool:
        """Whether the snippet should show the model an image: if it was tuned on any, and the upload can read them."""
        has_processor = any(file.name in PROCESSOR_FILES for file in self.files)
        return self.metadata.has_images and has_processor

    def file_named(self, name: str) -> Path:
        """Returns the local path of one of the uploaded files."""
        return next(file for file in self.files if file.name == name)

    def adapter_config(self) -> JsonObject:
        """Reads the uploaded adapter's config."""
        return read_json(self.file_named(CONFIG))

    def base_arguments(self) -> str:
        """Returns the Python arguments that name an adapter's base, with its revision if the adapter pins one."""
        revision = self.adapter_config().get("revision")
        if revision:
            return f"{self.base_model!r}, revision={escaped_json(revision)}"
        return repr(self.base_model)

    def python_snippet(self, imports: list[str], statements: list[str]) -> str:
        """Returns a Markdown block of Python, in which the statements can use the variable `repo`."""
        lines = [*imports, "", f"repo = {self.repo!r}", *statements]
        return code_block("python", "\n".join(lines))


def code_block(language: str, code: str) -> str:
    """Fences `code` for Markdown."""
    return f"```{language}\n{code}\n```"


def escaped_json(value: object, indent: int | None = None) -> str:
    """Returns JSON with no character that could end a Markdown code block or open an HTML tag."""
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    return text.replace("`", r"\u0060").replace("<", r"\u003c")
