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
from macft.tasks.datasets.duplicates import group_duplicates
from macft.tasks.datasets.mixed_splits import MixedSplits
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
        likely_wrong = sum(suspect.confidence > 0.5 for suspect in self.suspects)
        return {"rows": self._entries(), "likely_wrong": likely_wrong}

    def texts(self, count: int) -> list[str]:
        """Returns the first rows' texts. Where one word is in doubt, they begin near it."""
        suspects = self.suspects[:count]
        rows = self._rows_of(suspects)
        return [self._text(suspect, row) for suspect, row in zip(suspects, rows)]

    def write(self, output: OutputFile) -> None:
        """Writes each row's entry, followed by the columns that the row came with."""
        columns = [row.fields for row in self._rows_of(self.suspects)]
        write_results(output, self._entries(), columns)

    def _entries(self) -> list[JsonObject]:
        return [self._entry(suspect) for suspect in self.suspects]

    def _entry(self, suspect: Suspect) -> JsonObject:
        file, line = self.reader.place(self._row_number(suspect))
        entry: JsonObject = {
            "file": file,
            "line": line,
            "label": suspect.label,
            "suggested": suspect.suggested,
            "confidence": round(suspect.confidence, _CONFIDENCE_DECIMALS),
        }
        if suspect.word:
            text = self._decoded(suspect, suspect.word).strip()
            entry["word"] = text.partition(" ")[0]
        return entry

    def _text(self, suspect: Suspect, row: Row) -> str:
        text = self._decoded(suspect, slice(None))
        if not suspect.word:
            return _as_typed(text, row)
        text_before_word = self._decoded(suspect, slice(suspect.word.start))
        start = max(0, len(text_before_word) - _CHARACTERS_BEFORE_A_WORD)
        return text[start:]

    def _decoded(self, suspect: Suspect, positions: slice) -> str:
        """Returns the text of some of a suspect's tokens, without the special ones."""
        tokens = self.examples.sequences(suspect.example)[0]
        return self.reader.model.tokenizer.decode(tokens[positions].tolist(), markers=False)

    def _rows_of(self, suspects: list[Suspect]) -> list[Row]:
        """Reads the suspects' rows from their files again."""
        numbers = [self._row_number(suspect) for suspect in suspects]
        row_by_number = self.reader.rows_again(numbers)
        return [row_by_number[number] for number in numbers]

    def _row_number(self, suspect: Suspect) -> int:
        return int(self.examples.rows[suspect.example])


def _as_typed(decoded: str, row: Row) -> str:
    """Returns the row's cell that has this text, if one has. Decoding may have changed its letter case and spaces."""
    letters = _letters_of(decoded)
    for cell in row.fields.values():
        if isinstance(cell, str) and _letters_of(cell) == letters:
            return cell
    return decoded


def _letters_of(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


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
        splits = MixedSplits(settings["data.train"], settings["data.valid"]).splits
    except MacftError as error:
        raise MacftError(f"Cannot read the run's data. {error} Name the rows to audit, with --data FILE.") from None
    train = splits[0]
    # The last split is the training one again, if the run has no validation files of its own.
    valid = [part for part in splits[-1] if part not in train]
    return train + valid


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
    outputs = _head_outputs(session, examples)
    with _base_model(session):
        features = _hidden_features(session, examples)

    suspects = session.task.audit(examples, outputs, features)
    most_doubtful_first = sorted(suspects, key=lambda suspect: -suspect.confidence)
    return Audit(most_doubtful_first, examples, reader)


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


def _head_outputs(session: InferenceSession, examples: Examples) -> np.ndarray:
    """Returns the tuned model's outputs: (loss positions, outputs)."""
    engine = session.engine

    def run() -> _Outputs:
        return engine.task_outputs(session.task, examples, range(len(examples)))

    outputs = _in_order(engine, examples, run, is_pooled=False)
    return session.require_finite(outputs).astype(float)


def _hidden_features(session: InferenceSession, examples: Examples) -> np.ndarray:
    """Returns each example's mean hidden state or, for a head on each token, the state at each loss position.

    They are (examples or positions, features). A random projection narrows them if they are too many for a probe.
    """
    engine = session.engine
    is_pooled = session.task.output.is_pooled
    if is_pooled:
        examples = _with_loss_after_first_token(examples)
        width = feature_width(len(examples))
    else:
        width = feature_width(int(examples.loss_mask.sum()))
    hidden_size = engine.spec.hidden_size
    random = np.random.default_rng(0)
    projection = random.standard_normal((hidden_size, width), np.float32)

    def run() -> _Outputs:
        for indices, hidden in engine.hidden_states(examples, range(len(examples))):
            if width < hidden_size:
                yield indices, hidden @ projection
            else:
                yield indices, hidden

    features = _in_order(engine, examples, run, is_pooled=is_pooled)
    return session.require_finite(features)


def _with_loss_after_first_token(examples: Examples) -> Examples:
    """Makes every token a loss position but each example's first, unless that is its only one.

    An untuned model's first state says little, and a decoder's is far larger than the others.
    """
    starts = examples.offsets[:-1]
    lengths = np.diff(examples.offsets)
    loss_mask = np.ones(len(examples.tokens), bool)
    loss_mask[starts[lengths > 1]] = False
    return replace(examples, loss_mask=loss_mask)


def _in_order(engine: Engine, examples: Examples, run: Callable[[], _Outputs], *, is_pooled: bool) -> np.ndarray:
    """Runs the model, and puts its outputs in the examples' order: one for each loss position, or each one's mean."""
    starts = examples.offsets[:-1]
    position_counts = np.add.reduceat(examples.loss_mask, starts, dtype=int)

    def gather() -> np.ndarray:
        by_example = {}
        for indices, outputs in run():
            ends = np.cumsum(position_counts[indices])
            for index, block in zip(indices, np.split(outputs, ends[:-1])):
                if is_pooled:
                    by_example[index] = block.mean(axis=0, keepdims=True)
                else:
                    by_example[index] = block
        return np.concatenate([by_example[index] for index in range(len(examples))])

    return engine.retry_on_overflow(lambda: engine.retry_on_oom(gather))
