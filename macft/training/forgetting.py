"""Measures forgetting: a chat model's loss on short general chats, with its starting weights and with those it keeps.

Both passes come after training, so they cannot change it, and a resumed or older run needs nothing stored for them.
"""

from dataclasses import dataclass

import numpy as np

from macft.data.chat.conversations import read_conversation
from macft.data.chat.rendering import render_turns
from macft.data.chat.template import ChatTemplate
from macft.data.chat.tokenization import encode_chats
from macft.data.chat.turns import Turn
from macft.data.examples import ExampleBuilder, Examples
from macft.data.general import short_chats
from macft.errors import first_line
from macft.json_types import JsonObject
from macft.notices import notice, quiet
from macft.tasks.datasets.replay import template_of_result, why_no_replay
from macft.tasks.metrics.confidence_intervals import Measure
from macft.tasks.sft import Supervised
from macft.tasks.task import with_intervals
from macft.training.assessment import Assessment, described_change
from macft.training.final_model import FinalModel
from macft.training.training_run import TrainingRun

GENERAL_LOSS = "general_loss"

# A model forgot if its loss rose significantly, and by more than both of these.
_MAX_RISE = 0.5
_MAX_RELATIVE_RISE = 0.25
_SUGGESTED_REPLAY = 0.2


@dataclass(frozen=True)
class Forgetting:
    """The loss on the general chats, before training and after."""

    before: Measure
    after: Measure
    most_changed: Examples
    """The one chat whose answer lost the most probability."""

    @property
    def most_changed_question(self) -> str:
        (row,) = self.most_changed.rows
        return short_chats()[row]["prompt"]

    @property
    def change(self) -> str:
        """Nearly any tuning moves this loss significantly, so only a large rise counts as `worse`."""
        change = self.after.change_from(self.before)
        rise = self.after.value - self.before.value
        if change == "worse" and rise <= max(_MAX_RISE, _MAX_RELATIVE_RISE * self.before.value):
            return "slightly worse"
        return change


def add_to_assessment(assessment: Assessment, forgetting: Forgetting, run: TrainingRun) -> None:
    """Adds the general loss to the measures and, if the model forgot, says so in the verdict and in a warning."""
    before = forgetting.before
    after = forgetting.after
    assessment["measures"][GENERAL_LOSS] = described_change(before, after, forgetting.change)
    if forgetting.change != "worse":
        return
    cure = _cure(run)
    assessment["verdict"] += (
        f" The model forgot some of how it answered general questions: {GENERAL_LOSS} went from "
        f"{before.value:.3g} to {after.value:.3g}. To keep that, try {cure}."
    )
    assessment["warnings"].append(
        "The model forgot, and may answer any general question in the manner of the training data. That is fine if "
        f"it has only this job, or is meant to have this voice. Otherwise, train again with {cure}."
    )


def has_forgotten(result: JsonObject) -> bool:
    """Tells whether a run's stored result says so. Older runs did not measure it."""
    return result.get("measures", {}).get(GENERAL_LOSS, {}).get("change") == "worse"


def _cure(run: TrainingRun) -> str:
    replay = run.recipe.train.replay
    if why_no_replay(run.task, run.setup.dataset.reader):
        return "a lower train.learning_rate, or fewer steps"
    if replay < _SUGGESTED_REPLAY:
        return f"train.replay={_SUGGESTED_REPLAY}, or a lower train.learning_rate"
    return "a higher train.replay, or a lower train.learning_rate"


def measure_forgetting(run: TrainingRun, final_model: FinalModel | None) -> Forgetting | None:
    """Returns None if the run's model does not chat, or if the measurement fails.

    The engine must hold the weights that are kept, and does so again afterwards. Every rank of its process group must
    call this, and only the first has a `final_model`.
    """
    try:
        with quiet(True):  # What a template says of these chats is none of the user's data.
            template = template_of_result(run.task, run.setup.dataset.reader)
            if template is None:
                return None
            examples = general_examples(template, run.engine.spec.max_position_embeddings)
        return _measure(run, examples, final_model) if examples else None
    except Exception as error:  # noqa: BLE001
        # The result is saved. If this were raised, the run would never be marked as finished.
        notice(f"The loss on general chats was not measured: {first_line(error)}")
        return None


def general_examples(template: ChatTemplate, context_length: int) -> Examples:
    """Tokenizes those of the short chats that fit the model's context, with the loss on each answer's own words."""
    chats = [[_turn_of(template, chat["prompt"], chat["completion"], context_length)] for chat in short_chats()]
    builder = ExampleBuilder()
    for number, (sequence,) in enumerate(encode_chats(template.tokenizer, chats)):
        if len(sequence.ids) <= context_length:
            builder.add(number, sequence)
    return builder.build()


def _turn_of(template: ChatTemplate, question: str, answer: str, context_length: int) -> Turn:
    """Renders an exchange, and keeps out of its answer all that the template writes around the words.

    A chatty model expects neither an empty block of reasoning nor so early an end. Nearly any tuning makes both
    likelier, and that fall in the loss would hide a rise on the words.
    """
    (turn,) = render_turns(template, read_conversation(question, answer), context_length)
    opening, words, _ = turn.answer.partition(answer)
    if not words:  # The template has rewritten them.
        return turn
    prefix = opening.rstrip(" ")  # A space belongs to the token of the next word.
    return Turn(turn.prompt + prefix, opening.removeprefix(prefix) + words)


def _measure(run: TrainingRun, examples: Examples, final_model: FinalModel | None) -> Forgetting | None:
    engine = run.engine
    task = Supervised()
    # Where they are at hand, the kept weights need no second copy, which for full tuning might not fit.
    kept_weights = final_model.source.adapter.tensors if final_model and engine.holds_whole_model else None
    scores_after = task.score(engine, examples)
    with engine.with_weights(run.source.adapter.tensors, afterwards=kept_weights):
        scores_before = task.score(engine, examples)

    before = with_intervals(task, examples, scores_before, task.metrics(examples, scores_before))
    after = with_intervals(task, examples, scores_after, task.metrics(examples, scores_after))
    if not before or not after:  # The model's outputs are not finite.
        return None
    most_changed = np.argmax(scores_before - scores_after)
    return Forgetting(before["loss"], after["loss"], examples.take(np.arange(len(examples)) == most_changed))
