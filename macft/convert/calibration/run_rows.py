"""Finding a run's validation examples and its sample of training examples, for the run or one of its checkpoints."""

import datetime
from pathlib import Path

import numpy as np

from macft.adapters.run_results import CALIBRATION, VALID
from macft.adapters.source import Source
from macft.data.chat.template import SHIPPED
from macft.data.examples import Examples
from macft.errors import MacftError
from macft.files import read_json
from macft.json_types import JsonObject
from macft.notices import notice, quiet, say
from macft.ownership.records import FILES, RUN, unchanged
from macft.recipe import Recipe, nested
from macft.recipe_values import SCORERS
from macft.tasks.datasets.calibration_sample import training_sample
from macft.tasks.datasets.dataset import read_data


def validation_examples(source: Source) -> Examples | None:
    """Returns the examples that the source's run validated on, if it has a run and that had any."""
    if source.origin is None:
        return None
    return _load_if_intact(source.origin, VALID)


def training_examples(source: Source, valid: Examples | None) -> Examples | None:
    """Returns the run's sample of its training examples. If none is stored, it is drawn from the run's data again."""
    run = source.origin
    if run is None:
        return None
    stored = _load_if_intact(run, CALIBRATION)
    if stored:
        return stored

    say("This run stores no sample of its training rows. Reading its data again.")
    record = read_json(run / RUN)
    try:
        train = _read_again(source, record, valid)
    except (MacftError, OSError) as error:
        notice(f"The run's training data cannot be read. {error}")
        return None
    # Any other rows might be anything, the validation rows included.
    if train.fingerprint() != record["fingerprints"]["data.train"]:
        notice("The run's training data does not give the tokens that it did, so it is not used.")
        return None
    if train.has_unanswered:  # Only the stored sample has the teacher's answers.
        return None
    return training_sample(train, valid, record["settings"]["seed"])


def _load_if_intact(run: Path, name: str) -> Examples | None:
    if not (run / name).is_file():
        return None
    checksums = read_json(run / RUN).get(FILES)
    if checksums is not None and not unchanged(run, {name: checksums.get(name, "")}):
        notice(f"{run / name} is not as the run wrote it, so it is not used.")
        return None
    return Examples.load(run / name)


def _read_again(source: Source, record: JsonObject, valid: Examples | None) -> Examples:
    """Tokenizes the run's training data, and leaves out the rows that the run held out."""
    started_on = datetime.date.fromisoformat(record["started_on"])
    with quiet(True):  # The run gave the notices.
        _, task_data = read_data(_reading_recipe(record["settings"]), source.model, None, started_on)
    examples = task_data.mix.with_repeats(task_data.splits[0])
    if valid is None:
        return examples
    # Rows are numbered across all splits, so those of a separate validation file match none here.
    return examples.take(~np.isin(examples.rows, valid.rows))


def _reading_recipe(settings: JsonObject) -> Recipe:
    """Returns a recipe with those of a run's settings that decide its training tokens."""
    kept = {key: value for key, value in settings.items() if key.startswith(("data.", "model", "task", "teacher"))}
    kept["data.valid"] = "none"
    # A built-in reward skips the rows that it cannot score. A stored run's own code is never run.
    kept["reward"] = [name for name in settings.get("reward", []) if name in SCORERS]
    if kept["data.chat_template"] not in ("auto", *SHIPPED):
        kept["data.chat_template"] = (
            "model"  # The template is saved with the run's tokenizer, and its file may be gone.
        )
    return Recipe(**nested(kept))
