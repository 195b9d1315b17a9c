"""A SOURCE: a run folder, a PEFT adapter, an mlx-lm adapter or a plain model."""

from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from macft.errors import MacftError
from macft.files import read_json
from macft.models.adapter import MAGNITUDE, ROWS, A, Adapter, B, head_shapes, stored_head
from macft.models.adapter_formats import CONFIG, read_adapter
from macft.models.base import BaseModel, open_model
from macft.models.hub import locate
from macft.models.identity import BaseRecord, as_fingerprinted, as_recorded
from macft.models.tables import LM_HEAD, TableChange, Tables
from macft.models.tokenizer_loading import has_tokenizer
from macft.models.weights import choose_bits
from macft.notices import notice
from macft.ownership.records import ABOUT, ADAPTER, EXTENDED, MODEL, RUN, changed_files, result_folder
from macft.ownership.run_outputs import checkpoint_folders

FORMAT = 1
VALID, VALID_ROWS, START = "valid.safetensors", "held-out.jsonl", "start.safetensors"
_READ_SUFFIXES = (".json", ".safetensors", ".txt", ".model", ".jinja")


@dataclass(frozen=True)
class About:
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
    about: About
    chat_template: str | None = None
    """The template used in training, where it is not simply the tokenizer's."""
    run: Path | None = None
    folder: Path | None = None
    """Where the adapter was read from."""

    @property
    def files(self) -> list[Path]:
        """What it is made of, which no output may replace."""
        folders = [folder for folder in (self.model.files.folder, self.folder, self.run) if folder]
        found = [path for folder in folders for path in folder.iterdir() if path.suffix in _READ_SUFFIXES]
        return found + ([self.run / name for name in ("metrics.jsonl", "recipe.yaml", VALID_ROWS)] if self.run else [])

    @property
    def is_tuned(self) -> bool:
        """Whether it has a base to be compared with."""
        return self.adapter.changes_blocks or bool(self.model.tables) or self.is_whole_run

    @property
    def is_whole_run(self) -> bool:
        """Whether it is the model that a run of full tuning left."""
        return self.run is not None and self.folder == self.run / MODEL

    def untuned_model(self) -> BaseModel | None:
        """Its base, if leaving out the adapter does not give that. It has rows for any new tokens."""
        if self.is_whole_run:
            assert self.run
            base = _open_base(self.model.files.folder, None, read_json(self.run / RUN)["settings"])
        elif self.model.tables and not self.adapter.tokens:
            base = self.model.as_published
        else:
            return None
        size = self.model.architecture.vocab_size
        return base.with_tables(Tables(least_size=size) if size > base.architecture.vocab_size else None)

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
        return not (self.about.labels or self.model.architecture.family.is_encoder)

    @property
    def bits(self) -> int | None:
        """Of the base that the adapter was trained on."""
        architecture = self.model.architecture
        return choose_bits(architecture, "auto" if architecture.stored_bits else self.about.quantize or "none")

    @property
    def held_out(self) -> Path | None:
        return self.run / VALID if self.run and (self.run / VALID).is_file() else None


def open_source(name: str, base: str | None = None, *, compares_base: bool = True) -> Source:
    files = locate(name)
    folder, run = files.folder, None
    if (folder / RUN).is_file():
        check_format(read_json(folder / RUN), folder)
        folder, run = _result_of(folder), folder
    about = read_about(folder)
    if not (folder / CONFIG).is_file():
        if base:
            raise MacftError(f"{name} is not an adapter, so it takes no base.")
        return replace(_plain_model(open_model(str(folder) if run else name), about), run=run, folder=run and folder)

    config = read_json(folder / CONFIG)
    model = _open_base(folder, base, config)
    if compares_base and about and about.base:
        model = as_recorded(model, about.base)
    elif compares_base and run:
        model = as_fingerprinted(model, read_json(run / RUN))
    if changed_files(folder, r".*\.safetensors"):
        notice(f"The weights in {folder} are not as macft wrote them: they were damaged, or replaced.")
    adapter, tables = read_adapter(folder, config, model.architecture)
    model = model.with_tables(tables)
    if about is None:
        about = _guess_about(model, adapter, config)
    if about.labels:
        adapter = _with_whole_head(folder, model, adapter, len(about.labels))
    return Source(model, adapter, about, run=run, folder=folder)


def about_record(about: About) -> dict[str, Any]:
    return {"format": FORMAT, **asdict(about)}


def check_format(record: dict[str, Any], folder: Path) -> None:
    if record.get("format") != FORMAT:
        raise MacftError(f"{folder} is in format {record.get('format')}, and this macft reads {FORMAT}. Upgrade macft.")


def has_result(run: Path) -> bool:
    folder = result_folder(run)
    return (folder / (CONFIG if folder.name == ADAPTER else ABOUT)).is_file()


def _result_of(run: Path) -> Path:
    record = read_json(run / RUN)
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


def read_about(folder: Path) -> About | None:
    if not (folder / ABOUT).is_file():
        return None
    record = read_json(folder / ABOUT)
    check_format(record, folder)
    return About(**{item.name: record[item.name] for item in fields(About) if item.name in record})


def _open_base(folder: Path, base: str | None, config: dict[str, Any]) -> BaseModel:
    tokenizer_folder = folder if has_tokenizer(folder) else None
    if base:
        return open_model(base, tokenizer_folder)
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


def _plain_model(model: BaseModel, about: About | None) -> Source:
    labels = model.architecture.stored_labels
    about = replace(about, quantize=None) if about else _classifier(model, labels) if labels else About()
    head = _with_whole_head(model.files.folder, model, Adapter(), len(about.labels)) if about.labels else Adapter()
    return Source(model, head, about)


def _guess_about(model: BaseModel, adapter: Adapter, config: dict[str, Any]) -> About:
    output = adapter.tensors.get(f"{model.architecture.family.head.output}.weight")
    if output is None:
        if config.get("task_type") == "SEQ_CLS":
            raise MacftError("This classifier's adapter was saved without its head, so it could only guess.")
        return About()
    labels = model.architecture.stored_labels
    if not labels or len(labels) != len(output):
        notice("This adapter does not carry its label names, so they are numbered, and one label is taken to apply.")
        labels = [f"LABEL_{index}" for index in range(len(output))]
    return _classifier(model, labels)


def _classifier(model: BaseModel, labels: list[str]) -> About:
    config, pad = model.architecture.whole_config, model.architecture.config.pad_token_id
    several = config.problem_type == "multi_label_classification" or len(labels) == 1
    return About("multilabel" if several else "classify", None, labels, model.architecture.pooling, pad)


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
        folded = [f"{dense}.{part}" for part in (A, B, MAGNITUDE)]
        kept = {name: value for name, value in adapter.tensors.items() if name not in folded}
        adapter = Adapter(kept, {module: scale for module, scale in adapter.scales.items() if module != dense})
    return adapter.with_head(head)
