"""A base model as far as it is known before its weights are fetched."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from macft.models.architecture import Architecture, read_architecture
from macft.models.hub import ModelFiles, locate
from macft.models.tokenizer import Tokenizer
from macft.models.weights import Weights


@dataclass(frozen=True)
class BaseModel:
    files: ModelFiles
    architecture: Architecture
    tokenizer_folder: Path

    @property
    def name(self) -> str:
        return self.files.name

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.tokenizer_folder, self.architecture.config)

    def weights(self, bits: int | None = None) -> Weights:
        return Weights(self.files, self.architecture, bits)


def open_model(name: str, tokenizer_folder: Path | None = None) -> BaseModel:
    files = locate(name)
    return BaseModel(files, read_architecture(files.folder), tokenizer_folder or files.folder)
