"""Ranks a data set's rows by how likely their labels are to be wrong."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from macft.data.examples import Examples
from macft.data.reading.rows import Row
from macft.data.reading.sources import choose_split, find_splits
from macft.errors import MacftError, counted
from macft.files import read_json
from macft.inference.data_files.results import write_results
from macft.inference.session import InferenceSession
from macft.json_types import JsonObject
from macft.notices import say
from macft.ownership.outputs import OutputFile
from macft.ownership.records import RUN
from macft.runtime.engine import Engine
from macft.tasks.audit.probes import feature_width
from macft.tasks.common.row_reader import RowReader, SplitParts
from macft.tasks.datasets.dataset import find_sources
from macft.tasks.datasets.duplicates import group_duplicates
from macft.tasks.task import Suspect

_Outputs = Iterator[tuple[list[int], np.ndarray]]
"""Each micro-batch's examples, with the model's outputs at their loss positions."""

# The settings by which a run's own files were read, beside those that any data inherits.
_FILE_KEYS = ("header", "encoding")
MIN_ROWS_TO_AUDIT = 10
_CONFIDENCE_DECIMALS = 6
_CHARACTERS_BEFORE_A_WORD = 30


@dataclass(frozen=True)
class Audit:
    """Every row with the label that it may have instead, the most doubtful first."""

    suspects: list[Suspect]
    examples: Examples
    reader: RowReader

    def as_json(self) -> JsonObject:
        """Returns what `--json` prints."""
        return {"rows": self._entries(), "likely_wrong": sum(suspect.confidence > 0.5 for suspect in self.suspects)}

    def texts(self, count: int) -> list[str]:
        """Returns the first rows' texts. Where one word is in doubt, they begin near it."""
        tokenizer = self.reader.model.tokenizer
        suspects = self.suspects[:count]
        rows = self.reader.rows_again(map(self._row_number, suspects))
        texts = []
        for suspect in suspects:
            tokens = self.examples.sequences(suspect.example)[0].tolist()
            text = tokenizer.decode(tokens, markers=False)
            if suspect.word:
                offset = len(tokenizer.decode(tokens[: suspect.word.start], markers=False))
                texts.append(text[max(0, offset - _CHARACTERS_BEFORE_A_WORD) :])
            else:
                texts.append(_as_typed(text, rows[self._row_number(suspect)]))
        return texts

    def write(self, output: OutputFile) -> None:
        """Writes each row's entry, followed by the columns that the row came with."""
        numbers = [self._row_number(suspect) for suspect in self.suspects]
        rows = self.reader.rows_again(numbers)
        write_results(output, self._entries(), [rows[number].fields for number in numbers])

    def _entries(self) -> list[JsonObject]:
        entries = []
        for suspect in self.suspects:
            file, line = self.reader.place(self._row_number(suspect))
            entry = {
                "file": file,
                "line": line,
                "label": suspect.label,
                "suggested": suspect.suggested,
                "confidence": round(suspect.confidence, _CONFIDENCE_DECIMALS),
            }
            if suspect.word:
                tokens = self.examples.sequences(suspect.example)[0][suspect.word].tolist()
                entry["word"] = self.reader.model.tokenizer.decode(tokens, markers=False).strip().partition(" ")[0]
            entries.append(entry)
        return entries

    def _row_number(self, suspect: Suspect) -> int:
        return int(self.examples.rows[suspect.example])


def _as_typed(decoded: str, row: Row) -> str:
    """Returns the row's cell that has this text, if one has. Decoding may have changed its letter case and spaces."""

    def letters(text: str) -> str:
        return "".join(filter(str.isalnum, text.casefold()))

    cells = (cell for cell in row.fields.values() if isinstance(cell, str))
    return next((cell for cell in cells if letters(cell) == letters(decoded)), decoded)


def data_to_audit(session: InferenceSession, data: object) -> SplitParts:
    """Returns the files or tables of `data`, or if that is None those of the run's training and validation rows."""
    if not session.task.can_audit:
        raise MacftError(
            f"audit checks classes, numbers and tags, and this is a model for {session.task.description}. "
            "`macft eval --out` writes each row's result, by which you can sort them."
        )
    if data is not None:
        return choose_split(find_splits(data), "train", "valid", "test")
    run = session.source.origin
    if run is None:
        raise MacftError("Only a run's folder names its data. Name the rows to audit, with --data FILE.")
    settings = read_json(run / RUN)["settings"]
    try:
        splits = find_sources(settings["data.train"], settings["data.valid"])
    except MacftError as error:
        raise MacftError(f"Cannot read the run's data. {error} Name the rows to audit, with --data FILE.") from None
    train = splits[0]
    return train + [part for part in splits[-1] if part not in train]


def audit(session: InferenceSession, parts: SplitParts, *, is_runs_own: bool) -> Audit:
    """Audits the rows that `data_to_audit` gave. The model reads each twice: tuned, and as its base."""
    inherited = _FILE_KEYS if is_runs_own else ()
    reader, examples = session.data.tokenize(parts, *inherited)
    examples = group_duplicates(examples, by_prompt=False)
    row_count = len(np.unique(examples.rows))
    if row_count < MIN_ROWS_TO_AUDIT:
        raise MacftError(f"audit compares rows with each other, so it needs {MIN_ROWS_TO_AUDIT}, not {row_count}.")

    say(f"Reading {counted(row_count, 'row')} with the tuned model, and then with its base.")
    session.cache_image_features(examples)
    engine = session.engine
    task = session.task
    outputs = _gathered(
        engine, examples, lambda: engine.task_outputs(task, examples, range(len(examples))), is_pooled=False
    )
    with _base_model(session):
        features = _hidden_features(session.engine, examples, task.output.is_pooled)
    suspects = task.audit(examples, session.require_finite(outputs).astype(float), session.require_finite(features))
    return Audit(sorted(suspects, key=lambda suspect: -suspect.confidence), examples, reader)


@contextmanager
def _base_model(session: InferenceSession) -> Iterator[None]:
    """Within the block, the engine runs a model that has not seen these labels, if the source has one."""
    source = session.source
    if not source.is_tuned:
        say("This model has no base to fall back on, so wrong labels that it has memorised may be missed.")
        yield
        return
    with session.untuned():
        if not source.adapter.fully_trained and source.has_unmerged_adapter:
            # The run may have begun from `lora.init`, which may have been trained on the same labels.
            session.engine.use_adapter(source.adapter.without_block_changes())
        yield


def _hidden_features(engine: Engine, examples: Examples, is_pooled: bool) -> np.ndarray:
    """Returns the last hidden state at each loss position or, if `is_pooled`, each example's mean: (n, features)."""
    if is_pooled:
        # An untuned model's first state says little, and a decoder's is far larger than the others.
        is_read = np.ones(len(examples.tokens), bool)
        is_read[examples.offsets[:-1][np.diff(examples.offsets) > 1]] = False
        examples = replace(examples, loss_mask=is_read)

    hidden_size = engine.spec.hidden_size
    width = feature_width(len(examples) if is_pooled else int(examples.loss_mask.sum()))
    projection = np.random.default_rng(0).standard_normal((hidden_size, width), np.float32)

    def narrowed() -> _Outputs:
        for indices, hidden in engine.hidden_states(examples, range(len(examples))):
            yield indices, hidden @ projection if width < hidden_size else hidden

    return _gathered(engine, examples, narrowed, is_pooled=is_pooled)


def _gathered(engine: Engine, examples: Examples, run: Callable[[], _Outputs], *, is_pooled: bool) -> np.ndarray:
    """Runs the model, and puts its outputs in the examples' order: one for each loss position, or each one's mean."""
    position_counts = np.add.reduceat(examples.loss_mask, examples.offsets[:-1], dtype=int)

    def gather() -> np.ndarray:
        by_example = {}
        for indices, outputs in run():
            for index, block in zip(indices, np.split(outputs, np.cumsum(position_counts[indices])[:-1])):
                by_example[index] = block.mean(axis=0, keepdims=True) if is_pooled else block
        return np.concatenate([by_example[index] for index in range(len(examples))])

    return engine.retry_on_overflow(lambda: engine.retry_on_oom(gather))
