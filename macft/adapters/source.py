"""`Source`: what a command's SOURCE names. It is a run folder, a PEFT adapter, an mlx-lm adapter or a plain model."""

from dataclasses import dataclass, replace
from pathlib import Path

from macft.adapters.adapter import ROWS, Adapter
from macft.adapters.classifier_head import with_complete_head
from macft.adapters.metadata import (
    AdapterMetadata,
    check_format,
    headless_metadata,
    inferred_adapter_metadata,
    inferred_model_metadata,
    read_metadata,
)
from macft.adapters.reading import CONFIG, read_adapter
from macft.adapters.run_results import (
    HELD_OUT_ROWS,
    VALID,
    enclosing_run,
    refuse_untrained,
    say_if_diverged,
    usable_result,
)
from macft.errors import MacftError
from macft.files import read_json
from macft.json_types import JsonObject
from macft.models.base import BaseModel, open_model
from macft.models.embedding_changes import MatrixChange
from macft.models.hub import ModelFiles, locate
from macft.models.identity import as_fingerprinted, as_recorded
from macft.models.outputs import ModelOutput
from macft.models.sentence_modules.reading import MODULES, has_sentence_modules
from macft.models.spec import LM_HEAD
from macft.models.tokenization.loading import has_tokenizer, has_tokenizer_settings
from macft.models.weights.store import choose_bits
from macft.notices import notice
from macft.ownership.records import MODEL, RUN, current_run, refuse_damaged_weights

_INPUT_SUFFIXES = (".json", ".safetensors", ".txt", ".model", ".jinja")


@dataclass(frozen=True)
class Source:
    """A base model with an adapter. For a plain model, the adapter is empty or holds only a classifier's head."""

    model: BaseModel
    adapter: Adapter
    metadata: AdapterMetadata
    chat_template: str | None = None
    """The template used in training, where it is not simply the tokenizer's."""
    run: Path | None = None
    """The run folder, if that is what the user named. See also `origin`."""
    folder: Path | None = None
    """The folder that the adapter, or a run's fully tuned model, was read from."""
    base_override: str | None = None
    """For a run of full tuning, the `--base` that says where its base has moved to."""

    @property
    def files(self) -> list[Path]:
        """The files that it is made of, which no output may replace."""
        files = []
        for folder in (self.model.files.folder, self.folder, self.run):
            if folder:
                files += [path for path in folder.iterdir() if path.suffix in _INPUT_SUFFIXES]
        if self.run:
            files += [self.run / name for name in ("metrics.jsonl", "recipe.yaml", HELD_OUT_ROWS)]
        return files

    @property
    def is_tuned(self) -> bool:
        """Whether it is an adapter or a run's fully tuned model, and so has an untuned base to be compared with."""
        return self.has_unmerged_adapter or self.is_full_tuning_run

    @property
    def is_full_tuning_run(self) -> bool:
        """Whether it is the model that a run of full tuning left."""
        return self.run is not None and self.folder == self.run / MODEL

    @property
    def has_unmerged_adapter(self) -> bool:
        """Whether its tuning is held apart from the base. That of a merged or fully tuned model is not."""
        return self.adapter.changes_blocks or self.model.embedding_changes is not None

    @property
    def origin(self) -> Path | None:
        """Its run folder. Unlike `run`, this is set too if the user named `RUN/adapter` or a checkpoint."""
        return self.run or enclosing_run(self.folder or self.model.files.folder)

    @property
    def output(self) -> ModelOutput:
        """What it computes. An encoder that was tuned for no task has only its hidden states to give."""
        if self.metadata.output.has_lm_head and self.model.spec.family.is_encoder:
            return ModelOutput.POOLED_STATE
        return self.metadata.output

    @property
    def has_lm_head(self) -> bool:
        """Whether it generates text, which a classifier or an encoder does not."""
        return self.output.has_lm_head

    @property
    def bits(self) -> int | None:
        """The bits of the base that the adapter was trained on, or None if that was not quantized."""
        spec = self.model.spec
        return spec.stored_bits or choose_bits(spec, self.metadata.quantize or "none")

    @property
    def validation_examples_file(self) -> Path | None:
        """Its run's tokenized validation examples, if there are any: valid.safetensors, not held-out.jsonl."""
        if self.run and (self.run / VALID).is_file():
            return self.run / VALID
        return None

    def with_token_rows_in_model(self) -> "Source":
        """Returns the source with the trained tokens' rows moved from `adapter` to `model.embedding_changes`.

        Training holds them in the adapter. A source that is opened from disk has them in the model.
        """
        adapter = self.adapter
        changes = self.model.embedding_changes
        if not adapter.tokens or not changes:
            return self

        def with_rows(change: MatrixChange, module: str) -> MatrixChange:
            rows = adapter.tensors[f"{module}.{ROWS}"]
            return replace(change, rows=dict(zip(adapter.tokens, rows)))

        changes = replace(changes, embed_tokens=with_rows(changes.embed_tokens, self.model.spec.embed_tokens))
        if f"{LM_HEAD}.{ROWS}" in adapter.tensors:
            changes = replace(changes, lm_head=with_rows(changes.lm_head or MatrixChange(), LM_HEAD))
        model = self.model.with_embedding_changes(changes)
        vars(model)["tokenizer"] = self.model.tokenizer  # It is the same, and slow to load.

        other_tensors = {name: values for name, values in adapter.tensors.items() if not name.endswith(ROWS)}
        return replace(self, model=model, adapter=replace(adapter, tensors=other_tensors, tokens=()))


def open_source(
    name: str, base: str | None = None, *, verify_base: bool = True, may_be_untrained: bool = False
) -> Source:
    """Opens a run, an adapter or a model, by its folder or its Hub id.

    `base` takes the place of the base model that an adapter names. With `verify_base`, a base that is not the one
    that the adapter was trained on is refused. With `may_be_untrained`, a run that diverged and learned nothing is
    opened too, as for measuring it.
    """
    files = locate(name)
    folder = files.folder
    run = None
    if (folder / RUN).is_file():
        run = current_run(folder)
        check_format(read_json(run / RUN), run)
        folder = usable_result(run)
    metadata = read_metadata(folder)
    if not may_be_untrained:
        refuse_untrained(folder)
    say_if_diverged(folder)

    if (folder / CONFIG).is_file():
        return _open_adapter(replace(files, folder=folder), run, metadata, base, verify_base)
    if run:
        source = _plain_model(open_model(str(folder)), metadata)
        return replace(source, run=run, folder=folder, base_override=base)
    if base and not enclosing_run(folder):
        raise MacftError(f"{name} is not an adapter, so it takes no base.")
    return replace(_plain_model(open_model(name), metadata), base_override=base)


def headless_source(model: BaseModel, bits: int | None) -> Source:
    """Returns a base as it generates or embeds, without any classifier's head that it has."""
    metadata = replace(headless_metadata(model), quantize=bits)
    return Source(model, Adapter(), _with_sentence_modules(metadata, model))


def _plain_model(model: BaseModel, metadata: AdapterMetadata | None) -> Source:
    metadata = replace(metadata, quantize=None) if metadata else inferred_model_metadata(model)
    adapter = Adapter()
    if metadata.labels:
        adapter = with_complete_head(adapter, model, metadata.output, len(metadata.labels), model.files.folder)
    return Source(model, adapter, _with_sentence_modules(metadata, model))


def _open_adapter(
    files: ModelFiles, run: Path | None, metadata: AdapterMetadata | None, base: str | None, verify_base: bool
) -> Source:
    folder = files.folder
    refuse_damaged_weights(folder)
    adapter_config = read_json(folder / CONFIG)
    model = open_base(folder, base, adapter_config)
    if has_sentence_modules(folder):
        model = replace(model, sentence_files=files)
    if verify_base:
        model = _with_base_check(model, metadata, run)
    adapter, embedding_changes = read_adapter(folder, adapter_config, model.spec)
    model = model.with_embedding_changes(embedding_changes)
    _check_vocab_size(folder, model)

    if metadata is None:
        metadata = inferred_adapter_metadata(model, adapter, adapter_config, folder)
    pooler = model.spec.family.head.dense
    if metadata.labels:
        adapter = with_complete_head(adapter, model, metadata.output, len(metadata.labels), folder)
    if pooler in adapter.scales:
        notice(f"The adapter's change to {pooler} is left out, since only a classifier uses that layer.")
        adapter = adapter.without_module(pooler)
    return Source(model, adapter, _with_sentence_modules(metadata, model), run=run, folder=folder)


def _with_sentence_modules(metadata: AdapterMetadata, model: BaseModel) -> AdapterMetadata:
    """Adds an embedding model's modules. What was tuned for another task does not follow those of its base."""
    if metadata.output is not ModelOutput.POOLED_STATE:
        return metadata
    has_lost_modules = metadata.recipe and not has_sentence_modules(model.tokenizer_folder)
    if has_lost_modules or model.sentence_modules is None:
        raise MacftError(f"{model.tokenizer_folder} lacks its {MODULES}, which says how it pools. Copy all its files.")
    return replace(metadata, sentence_modules=model.sentence_modules)


def _with_base_check(model: BaseModel, metadata: AdapterMetadata | None, run: Path | None) -> BaseModel:
    """Returns the model, set to check itself against whatever the adapter or its run recorded of the base."""
    if metadata and metadata.base:
        return as_recorded(model, metadata.base)
    if run:
        return as_fingerprinted(model, read_json(run / RUN))
    return model


def _check_vocab_size(folder: Path, model: BaseModel) -> None:
    """Refuses an adapter that shrinks the vocabulary too far. A base may be cut to its tokenizer's size at most."""
    vocab_size = model.spec.vocab_size
    if vocab_size >= model.as_published.spec.vocab_size:
        return
    tokenizer_size = len(model.tokenizer.library)
    if vocab_size < tokenizer_size:
        raise MacftError(
            f"{folder} has an embedding or a head for {vocab_size:,} tokens, and the tokenizer has {tokenizer_size:,}. "
            "It was made for another base model."
        )


def open_base(folder: Path, base: str | None, adapter_config: JsonObject) -> BaseModel:
    """Opens the base of what `folder` holds, with the tokenizer that lies there, or as much of one as lies there."""
    if has_tokenizer(folder):
        return _open_named_base(folder, base, adapter_config, tokenizer_folder=folder)
    model = _open_named_base(folder, base, adapter_config, tokenizer_folder=None)
    if has_tokenizer_settings(folder):
        return replace(model, tokenizer_settings=folder)
    return model


def _open_named_base(
    folder: Path, base: str | None, adapter_config: JsonObject, tokenizer_folder: Path | None
) -> BaseModel:
    if base:
        return open_model(base, tokenizer_folder)
    if (folder / CONFIG).is_file() and (folder / "config.json").is_file() and any(folder.glob("model*.safetensors")):
        return open_model(str(folder))  # transformers too takes the weights that lie beside an adapter.

    # The first key is PEFT's, and the second mlx-lm's.
    name = adapter_config.get("base_model_name_or_path") or adapter_config.get("model")
    if not name:
        raise MacftError(f"{folder / CONFIG} does not name its base model. Give it with --base MODEL.")
    revision = adapter_config.get("revision")
    if revision and revision != "unsloth" and not Path(str(name)).is_dir():  # Unsloth used to sign its name there.
        name = f"{name}@{revision}"
    try:
        return open_model(str(name), tokenizer_folder)
    except MacftError as error:
        raise MacftError(f"Cannot open this adapter's base. {error} If it has moved, use --base MODEL.") from error
