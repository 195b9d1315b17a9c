"""A base model as far as it is known before its weights are fetched."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from macft.models.architecture import Architecture, read_architecture
from macft.models.embedding_changes import Tables
from macft.models.hub import ModelFiles, locate
from macft.models.tokenization.end_token import learned_end
from macft.models.tokenization.tokenizer import Tokenizer
from macft.models.weights.store import Weights
from macft.ownership.records import refuse_damaged_weights


@dataclass(frozen=True)
class BaseModel:
    files: ModelFiles
    architecture: Architecture
    tokenizer_folder: Path
    check: Callable[[Weights], None] = lambda _: None
    """Raises if these are not the weights that an adapter needs. It runs once they are fetched."""
    tables: Tables | None = None
    original: "BaseModel | None" = None
    """Before `tables` changed it."""
    new_tokens: tuple[tuple[str, bool], ...] = ()
    """For its tokenizer, each with whether it is one of the chat template's markers."""
    tokenizer_settings: Path | None = None
    """An adapter's folder that has a chat template or a tokenizer_config.json, and no vocabulary."""

    @property
    def as_published(self) -> "BaseModel":
        return self.original or self

    def with_tables(self, tables: Tables | None) -> "BaseModel":
        base = self.as_published
        return (
            replace(self, architecture=tables.of(base.architecture), tables=tables, original=base) if tables else self
        )

    def with_new_tokens(self, texts: Sequence[str], template: str) -> "BaseModel":
        if not texts:
            return self
        model = replace(self, new_tokens=tuple((text, _is_marker(text, template)) for text in texts))
        return model.with_tables(replace(self.tables or Tables(), least_size=max(model.trained_tokens) + 1))

    @cached_property
    def trained_tokens(self) -> dict[int, list[int]]:
        """Each with the tokens that stood for it before. Those that an adapter had trained are trained on."""
        texts, earlier = [text for text, _ in self.new_tokens], self.tables.embedding.rows if self.tables else ()
        trained = {token: [token] for token in earlier}
        if texts:
            pieces = replace(self, new_tokens=()).tokenizer.encode_inside(texts)
            trained |= {token: own for token, own in zip(self.tokenizer.token_ids(texts), pieces) if token is not None}
        return trained

    @property
    def name(self) -> str:
        return self.files.name

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer(
            self.tokenizer_folder, self.architecture.whole_config, self.files.folder, self.tokenizer_settings
        )
        # An adapter's has the end token that it was taught.
        is_models_own = self.tokenizer_folder == self.files.folder and not self.tokenizer_settings
        if is_models_own and (end := learned_end(tokenizer, self.files, self.as_published.architecture)) is not None:
            tokenizer.end_with(end)
        tokenizer.add(self.new_tokens)
        return tokenizer

    def weights(self, bits: int | None = None) -> Weights:
        return self._checked_weights if bits is None else self._checked_weights.quantized(bits)

    @cached_property
    def _checked_weights(self) -> Weights:
        if self.tables:
            return self.tables.folded_into(self.as_published.weights())
        weights = Weights(self.files, self.architecture)
        refuse_damaged_weights(self.files.folder)
        self.check(weights)
        return weights


def open_model(name: str, tokenizer_folder: Path | None = None) -> BaseModel:
    files = locate(name)
    return BaseModel(files, read_architecture(files.folder, files), tokenizer_folder or files.folder)


def _is_marker(text: str, template: str) -> bool:
    """A word may occur in a template's source by chance. As a special token, it would vanish from every answer."""
    return text in template and bool(re.fullmatch(r"<.+>|\[.+\]", text))
