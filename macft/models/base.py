"""`BaseModel`: the model that is tuned, with its spec, its tokenizer, and weights that are fetched on first use."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from macft.models.embedding_changes import EmbeddingChanges
from macft.models.hub import ModelFiles, locate
from macft.models.sentence_modules.modules import SentenceModules
from macft.models.sentence_modules.reading import has_sentence_modules, read_sentence_modules
from macft.models.spec import ModelSpec, read_spec
from macft.models.tokenization.end_token import learned_end_token
from macft.models.tokenization.tokenizer import NewToken, Tokenizer
from macft.models.weights.store import Weights
from macft.ownership.records import refuse_damaged_weights


class Pretrained:
    """A model's files and their spec. All the `BaseModel`s that derive from one `open_model` share this object."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.spec = read_spec(files.folder, files)

    def open_weights(self) -> Weights:
        """Fetches the weights if need be. If the spec was only an estimate, theirs takes its place."""
        weights = Weights.from_files(self.files, self.spec)
        self.spec = weights.spec
        return weights


@dataclass(frozen=True)
class BaseModel:
    """A pretrained model, with any new tokens, and any changes that an adapter makes to its embedding and head."""

    pretrained: Pretrained
    tokenizer_folder: Path
    """The model's folder, or that of an adapter which has a tokenizer."""
    check_weights: Callable[[Weights], None] | None = None
    """Raises if these are not the weights that an adapter needs. It runs once they are fetched."""
    embedding_changes: EmbeddingChanges | None = None
    before_changes: BaseModel | None = None
    """The model without its `embedding_changes`, if it has any."""
    new_tokens: tuple[NewToken, ...] = ()
    tokenizer_settings: Path | None = None
    """An adapter's folder that has a chat template or a tokenizer_config.json, and no vocabulary."""
    sentence_files: ModelFiles | None = None
    """An adapter that has sentence-transformers modules of its own, which take the place of the model's."""

    @property
    def files(self) -> ModelFiles:
        return self.pretrained.files

    @property
    def name(self) -> str:
        return self.files.name

    @property
    def spec(self) -> ModelSpec:
        """The model's shapes. This is the very object that its `weights` have."""
        if self.embedding_changes:
            return self.embedding_changes.changed_spec(self.pretrained.spec)
        return self.pretrained.spec

    @property
    def as_published(self) -> BaseModel:
        """The model without any `embedding_changes`: its embedding and its head are those in its files."""
        return self.before_changes or self

    def with_embedding_changes(self, changes: EmbeddingChanges | None) -> BaseModel:
        """Returns the model with these changes in the place of any earlier ones. None leaves it as it is."""
        if changes is None:
            return self
        return replace(self, embedding_changes=changes, before_changes=self.as_published)

    def with_min_vocab_size(self, vocab_size: int) -> BaseModel:
        """Returns the model with an embedding and a head of at least this many rows."""
        changes = self.embedding_changes or EmbeddingChanges()
        return self.with_embedding_changes(replace(changes, min_vocab_size=vocab_size))

    def with_new_tokens(self, texts: Sequence[str], template: str) -> BaseModel:
        """Returns the model with a token for each text. Those that the chat template uses as markers are special."""
        if not texts:
            return self
        new_tokens = tuple(NewToken(text, _is_marker(text, template)) for text in texts)
        model = replace(self, new_tokens=new_tokens)
        return model.with_min_vocab_size(max(model.trained_tokens) + 1)

    @cached_property
    def trained_tokens(self) -> dict[int, list[int]]:
        """The tokens whose embedding rows are trained, each with the tokens that stood for its text before.

        Those whose rows an adapter has already trained go on being trained, and stand for themselves.
        """
        trained: dict[int, list[int]] = {}
        if self.embedding_changes:
            trained = {token: [token] for token in self.embedding_changes.embed_tokens.rows}
        if not self.new_tokens:
            return trained
        texts = [new_token.text for new_token in self.new_tokens]
        earlier_tokenizer = replace(self, new_tokens=()).tokenizer
        earlier_pieces = earlier_tokenizer.encode_inside(texts)
        for token, pieces in zip(self.tokenizer.token_ids(texts), earlier_pieces):
            if token is not None:
                trained[token] = pieces
        return trained

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer(self.tokenizer_folder, self.spec.full_config, self.files.folder, self.tokenizer_settings)
        # An adapter's tokenizer has the end token that the adapter was taught.
        is_from_adapter = self.tokenizer_folder != self.files.folder or self.tokenizer_settings is not None
        if not is_from_adapter:
            if self.spec.vision:
                tokenizer.use_processors_template(self.files.folder)
            end_token = learned_end_token(tokenizer, self.files, self.pretrained.spec)
            if end_token is not None:
                tokenizer.end_with(end_token)
        tokenizer.add(self.new_tokens)
        return tokenizer

    @cached_property
    def sentence_modules(self) -> SentenceModules | None:
        """How sentence-transformers makes a text's vector with this model, or None if it was not saved for that."""
        files = self.sentence_files or self.files
        if not has_sentence_modules(files.folder):
            return None
        return read_sentence_modules(files, self.spec)

    def weights(self, bits: int | None = None) -> Weights:
        """Returns the weights, with the blocks' matrices quantized to `bits`. The first call may download them."""
        if bits is None:
            return self._checked_weights
        return self._checked_weights.quantized(bits)

    @cached_property
    def _checked_weights(self) -> Weights:
        if self.embedding_changes:
            return self.embedding_changes.folded_into(self.as_published.weights())
        weights = self.pretrained.open_weights()
        refuse_damaged_weights(self.files.folder)
        if self.check_weights:
            self.check_weights(weights)
        return weights


def open_model(name: str, tokenizer_folder: Path | None = None) -> BaseModel:
    """Opens a model by its folder or its Hub id. Only its small files are downloaded."""
    files = locate(name)
    return BaseModel(Pretrained(files), tokenizer_folder or files.folder)


def _is_marker(text: str, template: str) -> bool:
    """Tells whether a new token is one of the chat template's markers, such as `<|tool|>`."""
    # A word may occur in a template's source by chance. As a special token, it would vanish from every answer.
    is_bracketed = re.fullmatch(r"<.+>|\[.+\]", text) is not None
    return is_bracketed and text in template
