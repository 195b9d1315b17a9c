"""A SOURCE: a run folder, a PEFT adapter, an mlx-lm adapter or a plain model."""

from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from macft.adapters.adapter import MAGNITUDE, ROWS, A, Adapter, B, head_shapes, stored_head
from macft.adapters.reading import CONFIG, read_adapter
from macft.errors import MacftError
from macft.files import read_json
from macft.models.base import BaseModel, open_model
from macft.models.embedding_changes import LM_HEAD, TableChange
from macft.models.hub import locate
from macft.models.identity import BaseRecord, as_fingerprinted, as_recorded
from macft.models.tokenization.loading import has_tokenizer, has_tokenizer_settings
from macft.models.weights.store import choose_bits
from macft.notices import notice
from macft.ownership.records import (
    EXTENDED,
    METADATA,
    MODEL,
    REPLACEMENT,
    RUN,
    changed_files,
    current_run,
    has_result,
    refuse_damaged_weights,
    result_folder,
    run_record,
)
from macft.ownership.run_outputs import checkpoint_folders

FORMAT = 1
VALID, VALID_ROWS, START = "valid.safetensors", "held-out.jsonl", "start.safetensors"
_NO_REGRESSION = "macft has no such task, and would give its numbers as probabilities."
_READ_SUFFIXES = (".json", ".safetensors", ".txt", ".model", ".jinja")


@dataclass(frozen=True)
class AdapterMetadata:
    """What does not travel in PEFT's files. Stored as macft.json."""

    task: str = "sft"
    quantize: int | None = None
    labels: list[str] | None = None
    pooling: str | None = None
    pad_token_id: int | None = None
    threshold: float = 0.5
    max_length: int | None = None
    chat: bool | None = None
    """Whether prompts go through the chat template. False after training on plain text; None if unknown."""
    recipe: dict[str, Any] = field(default_factory=dict)
    """The settings of the run, with no local path."""
    metrics: dict[str, float] = field(default_factory=dict)
    base_model: str | None = None
    """For a merged model, the Hub id of what it was made from."""
    base: BaseRecord | None = None
    """For an adapter, what tells the model that it was trained on from any other."""


@dataclass(frozen=True)
class Source:
    model: BaseModel
    adapter: Adapter
    metadata: AdapterMetadata
    chat_template: str | None = None
    """The template used in training, where it is not simply the tokenizer's."""
    run: Path | None = None
    folder: Path | None = None
    """Where the adapter was read from."""
    given_base: str | None = None
    """For a run of full tuning, where its base is now."""

    @property
    def files(self) -> list[Path]:
        """What it is made of, which no output may replace."""
        folders = [folder for folder in (self.model.files.folder, self.folder, self.run) if folder]
        found = [path for folder in folders for path in folder.iterdir() if path.suffix in _READ_SUFFIXES]
        return found + ([self.run / name for name in ("metrics.jsonl", "recipe.yaml", VALID_ROWS)] if self.run else [])

    @property
    def is_tuned(self) -> bool:
        """Whether it has a base to be compared with."""
        return self.folder_has_adapter or self.is_whole_run

    @property
    def is_whole_run(self) -> bool:
        """Whether it is the model that a run of full tuning left."""
        return self.run is not None and self.folder == self.run / MODEL

    @property
    def folder_has_adapter(self) -> bool:
        """False for a whole model, whose tuning cannot be switched off."""
        return self.adapter.changes_blocks or bool(self.model.tables)

    @property
    def origin(self) -> Path | None:
        """The run that it belongs to, even if it was named by its own folder within that."""
        return self.run or run_around(self.folder or self.model.files.folder)

    def with_rows_folded(self) -> "Source":
        """With the rows that it trains in its model, as they are when it is opened again."""
        adapter, model, tables = self.adapter, self.model, self.model.tables
        if not adapter.tokens or not tables:
            return self
        embedding, head = (adapter.tensors.get(f"{name}.{ROWS}") for name in (model.architecture.embedding, LM_HEAD))
        assert embedding is not None
        tables = replace(tables, embedding=replace(tables.embedding, rows=dict(zip(adapter.tokens, embedding))))
        if head is not None:
            tables = replace(tables, head=replace(tables.head or TableChange(), rows=dict(zip(adapter.tokens, head))))
        folded = model.with_tables(tables)
        vars(folded)["tokenizer"] = model.tokenizer  # It is the same, and slow to load.
        kept = {name: own for name, own in adapter.tensors.items() if not name.endswith(ROWS)}
        return replace(self, model=folded, adapter=replace(adapter, tensors=kept, tokens=()))

    @property
    def has_lm_head(self) -> bool:
        return not (self.metadata.labels or self.model.architecture.family.is_encoder)

    @property
    def bits(self) -> int | None:
        """Of the base that the adapter was trained on."""
        architecture = self.model.architecture
        return choose_bits(architecture, "auto" if architecture.stored_bits else self.metadata.quantize or "none")

    @property
    def held_out(self) -> Path | None:
        return self.run / VALID if self.run and (self.run / VALID).is_file() else None


def open_source(
    name: str, base: str | None = None, *, compares_base: bool = True, may_be_untrained: bool = False
) -> Source:
    """With `may_be_untrained`, a run that diverged and learned nothing is opened too, as for measuring it."""
    files = locate(name)
    folder, run = files.folder, None
    if (folder / RUN).is_file():
        run = current_run(folder)
        check_format(read_json(run / RUN), run)
        folder = _result_of(run)
    metadata = read_metadata(folder)
    if not may_be_untrained:
        refuse_untrained(folder)
    say_if_diverged(folder)
    if not (folder / CONFIG).is_file():
        if base and not (run or run_around(folder)):
            raise MacftError(f"{name} is not an adapter, so it takes no base.")
        model = open_model(str(folder) if run else name)
        return replace(_plain_model(model, metadata), run=run, folder=run and folder, given_base=base)

    refuse_damaged_weights(folder)
    config = read_json(folder / CONFIG)
    model = open_base(folder, base, config)
    if compares_base and metadata and metadata.base:
        model = as_recorded(model, metadata.base)
    elif compares_base and run:
        model = as_fingerprinted(model, read_json(run / RUN))
    adapter, tables = read_adapter(folder, config, model.architecture)
    model = model.with_tables(tables)
    _check_vocabulary_size(folder, model)
    if metadata is None:
        metadata = _guess_metadata(model, adapter, config)
    if metadata.labels:
        adapter = _with_whole_head(folder, model, adapter, len(metadata.labels))
    elif (pooler := model.architecture.family.head.dense) in adapter.scales:
        notice(f"The adapter's change to {pooler} is left out, since only a classifier uses that layer.")
        adapter = _without_module(adapter, pooler)
    return Source(model, adapter, metadata, run=run, folder=folder)


def run_around(folder: Path) -> Path | None:
    """The run that has this folder as its result or as a checkpoint."""
    run = folder.parent.parent if folder.parent.name == "checkpoints" else folder.parent
    if not run_record(run):
        return None
    return run if folder == result_folder(run) or folder in checkpoint_folders(run) else None


def refuse_untrained(folder: Path) -> None:
    """Refuses the result of a run that diverged before any checkpoint was better than its start."""
    if _step_kept_after_divergence(folder) == 0:
        raise MacftError(
            f"The run in {folder.parent} diverged, and kept the model as it began, with nothing learned. "
            "Train again, at a lower train.learning_rate."
        )


def say_if_diverged(folder: Path) -> None:
    if (step := _step_kept_after_divergence(folder)) is not None:
        kept = f"its best checkpoint, of step {step:,}" if step else "the model as it began, with nothing learned"
        notice(f"The run in {folder.parent} diverged. This is {kept}.")


def _step_kept_after_divergence(folder: Path) -> int | None:
    run = run_around(folder)
    result = read_json(run / RUN).get("result", {}) if run and folder == result_folder(run) else {}
    return result.get("best_step") or 0 if result.get("diverged") else None


def metadata_record(metadata: AdapterMetadata) -> dict[str, Any]:
    return {"format": FORMAT, **asdict(metadata)}


def check_format(record: dict[str, Any], folder: Path) -> None:
    if record.get("format") != FORMAT:
        raise MacftError(f"{folder} is in format {record.get('format')}, and this macft reads {FORMAT}. Upgrade macft.")


def _result_of(run: Path) -> Path:
    record = read_json(run / RUN)
    if checkpoint_folders(run / REPLACEMENT):
        notice(f"A run that is to replace the one in {run} is unfinished. Using the earlier one.")
    if has_result(run):
        if EXTENDED in record and "result" not in record:
            notice(f"The extension of the run in {run} is unfinished. Using the adapter that it has.")
        return result_folder(run)
    # A kill may fall between removing an extended run's adapter and putting the new one in its place.
    earlier = [f"step-{own['kept_step']}" for own in record.get(EXTENDED, [])[-1:]]
    folders = sorted(checkpoint_folders(run), key=lambda folder: folder.name not in earlier)
    saved = next((folder for folder in folders if not changed_files(folder)), None)
    if not saved:
        raise MacftError(f"The run in {run} has no whole checkpoint yet. Run its train command again.")
    notice(f"The run in {run} is unfinished. Using its checkpoint {saved.name}.")
    return saved


def read_metadata(folder: Path) -> AdapterMetadata | None:
    if not (folder / METADATA).is_file():
        return None
    record = read_json(folder / METADATA)
    check_format(record, folder)
    return AdapterMetadata(**{item.name: record[item.name] for item in fields(AdapterMetadata) if item.name in record})


def open_base(folder: Path, base: str | None, config: dict[str, Any]) -> BaseModel:
    """With the tokenizer that lies in `folder`, or with as much of one as lies there."""
    if has_tokenizer(folder):
        return _named_base(folder, base, config, folder)
    model = _named_base(folder, base, config, None)
    return replace(model, tokenizer_settings=folder) if has_tokenizer_settings(folder) else model


def _named_base(folder: Path, base: str | None, config: dict[str, Any], tokenizer_folder: Path | None) -> BaseModel:
    if base:
        return open_model(base, tokenizer_folder)
    if (folder / CONFIG).is_file() and (folder / "config.json").is_file() and any(folder.glob("model*.safetensors")):
        return open_model(str(folder))  # transformers too takes the weights that lie beside an adapter.
    recorded = config.get("base_model_name_or_path") or config.get("model")
    if not recorded:
        raise MacftError(f"{folder / CONFIG} does not name its base model. Give it with --base MODEL.")
    revision = config.get("revision")
    if revision and revision != "unsloth" and not Path(str(recorded)).is_dir():  # Unsloth used to sign its name there.
        recorded = f"{recorded}@{revision}"
    try:
        return open_model(str(recorded), tokenizer_folder)
    except MacftError as error:
        raise MacftError(f"Cannot open this adapter's base. {error} If it has moved, use --base MODEL.") from error


def _plain_model(model: BaseModel, metadata: AdapterMetadata | None) -> Source:
    labels = model.architecture.stored_labels
    metadata = (
        replace(metadata, quantize=None) if metadata else _classifier(model, labels) if labels else AdapterMetadata()
    )
    head = (
        _with_whole_head(model.files.folder, model, Adapter(), len(metadata.labels)) if metadata.labels else Adapter()
    )
    return Source(model, head, metadata)


def _guess_metadata(model: BaseModel, adapter: Adapter, config: dict[str, Any]) -> AdapterMetadata:
    output = adapter.tensors.get(f"{model.architecture.family.head.output}.weight")
    if output is None:
        if config.get("task_type") == "SEQ_CLS":
            raise MacftError("This classifier's adapter was saved without its head, so it could only guess.")
        return AdapterMetadata()
    if len(output) == 1 and model.architecture.whole_config.problem_type != "multi_label_classification":
        raise MacftError(
            f"This adapter's head has one output, which transformers trains as regression. {_NO_REGRESSION}"
        )
    labels = model.architecture.stored_labels
    if not labels or len(labels) != len(output):
        notice("This adapter does not carry its label names, so they are numbered, and one label is taken to apply.")
        labels = [f"LABEL_{index}" for index in range(len(output))]
    return _classifier(model, labels)


def _classifier(model: BaseModel, labels: list[str]) -> AdapterMetadata:
    config, pad = model.architecture.whole_config, model.architecture.config.pad_token_id
    if config.problem_type == "regression":
        raise MacftError(f"{model.name} has a regression head. {_NO_REGRESSION}")
    several = config.problem_type == "multi_label_classification" or len(labels) == 1
    return AdapterMetadata("multilabel" if several else "classify", None, labels, model.architecture.pooling, pad)


def _with_whole_head(folder: Path, model: BaseModel, adapter: Adapter, label_count: int) -> Adapter:
    """Takes the head's frozen layers from the base, and folds in any LoRA on them."""
    shapes, dense = head_shapes(model.architecture, label_count), model.architecture.family.head.dense
    head, output = adapter.head, model.architecture.family.head.output
    if set(shapes) - set(head):
        stored = stored_head(model.weights(), label_count)
        head = {
            name: value
            for name, value in stored.items()
            if not adapter.changes_blocks or not name.startswith(f"{output}.")
        } | head
    for name, shape in shapes.items():
        if name not in head or head[name].shape != shape:
            raise MacftError(f"{folder} lacks its classifier head for {label_count} labels ({name}).")
    if dense and dense in adapter.scales:
        head[f"{dense}.weight"] = head[f"{dense}.weight"] + adapter.update(dense)
        if (magnitude := adapter.tensors.get(f"{dense}.{MAGNITUDE}")) is not None:
            head[f"{dense}.weight"] *= (magnitude / np.linalg.norm(head[f"{dense}.weight"], axis=1))[:, None]
        adapter = _without_module(adapter, dense)
    return adapter.with_head(head)


def _without_module(adapter: Adapter, module: str) -> Adapter:
    names = [f"{module}.{part}" for part in (A, B, MAGNITUDE)]
    kept = {name: value for name, value in adapter.tensors.items() if name not in names}
    return Adapter(kept, {other: scale for other, scale in adapter.scales.items() if other != module})


def _check_vocabulary_size(folder: Path, model: BaseModel) -> None:
    """A base may have been cut to its tokenizer's size, and no further."""
    size = model.architecture.vocab_size
    if size < model.as_published.architecture.vocab_size and size < (needed := len(model.tokenizer.library)):
        raise MacftError(
            f"{folder} has an embedding or a head for {size:,} tokens, and the tokenizer has {needed:,}. "
            "It was made for another base model."
        )
