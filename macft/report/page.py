"""Writes a run's report.html: one file, with no script and nothing to fetch."""

from collections import Counter
from datetime import timedelta
from pathlib import Path

import numpy as np

from macft.data.examples import Examples
from macft.errors import MacftError
from macft.files import encoded, readable
from macft.inference.evaluation import compare
from macft.inference.evaluation.scoring import ScoredCompletion
from macft.inference.session import InferenceSession
from macft.json_types import JsonObject
from macft.notices import notice
from macft.report import confidence_tables
from macft.report.charts import training_charts
from macft.report.metric_tables import before_and_after_table
from macft.report.rendering import render_page
from macft.report.source_tables import by_source_table
from macft.report.thumbnails import example_thumbnails, thumbnails
from macft.runs.layout import REPORT
from macft.runs.metrics_log import is_training_step, read_metrics
from macft.training.final_model import FinalModel
from macft.training.forgetting import Forgetting
from macft.training.result import TrainResult
from macft.training.training_run import TrainingRun

_MAX_MISTAKES = 15
_MAX_BEST_AND_WORST = 5
_MAX_LABELS_IN_MATRIX = 100
_MAX_SKIP_REASONS = 20

_SAMPLE_ANSWERS = 3
_ANSWER_TOKENS = 2048
"""The most tokens in a sample answer."""
_PLAIN_TEXT_ANSWER_TOKENS = 64
_GENERAL_ANSWER_TOKENS = 32
# Sample answers may take this share of the time that training took, within these bounds.
_ANSWER_TIME_SHARE = 0.15
_MIN_ANSWER_SECONDS = 60
_MAX_ANSWER_SECONDS = 300

# The template's variables that need the model. A section is left out if its variable is None.
_OPTIONAL_SECTIONS = (
    "coverage",
    "confused_pairs",
    "answers",
    "general_answer",
    "per_label",
    "per_target",
    "confusion",
    "labels",
    "passages",
    "mistakes",
    "successes",
)


def write_report(
    run: TrainingRun,
    final_model: FinalModel,
    result: TrainResult,
    logits: np.ndarray | None,
    forgetting: Forgetting | None,
) -> None:
    """Writes report.html into the run folder. The engine must hold the weights of `final_model`.

    `logits` are a classifier's for `run.report_examples`, if computing them needed the other ranks.
    """
    assert run.folder
    lines = read_metrics(run.folder.path)
    step_lines = [line for line in lines if is_training_step(line)]
    training_seconds = sum(line["seconds"] for line in step_lines)

    sections: dict[str, object] = dict.fromkeys(_OPTIONAL_SECTIONS)
    try:
        sections |= _model_output_sections(run, final_model, training_seconds, logits, forgetting)
    except MacftError as error:
        notice(f"The report leaves out the model's answers. {error}")

    reader = run.setup.dataset.reader
    skip_reasons = Counter(entry.reason for entry in reader.skipped)
    page = render_page(
        "report.html",
        name=run.folder.output.name,
        facts=_facts(run, final_model, step_lines, training_seconds),
        measures=before_and_after_table(result["measures"]),
        by_source=by_source_table(result.get("sources", [])),
        verdict=result["verdict"],
        warnings=result["warnings"],
        charts=training_charts(lines, run.plan.footprint.total),
        recipe=run.folder.recipe_text,
        unused=list(reader.unused.values()),
        skipped=skip_reasons.most_common(_MAX_SKIP_REASONS),
        held_out=run.valid_examples is not None,
        confidence_tables=confidence_tables,
        **sections,
    )
    with run.folder.staged(REPORT) as draft:
        draft.write_bytes(encoded(page))


def _facts(
    run: TrainingRun, final_model: FinalModel, step_lines: list[JsonObject], training_seconds: float
) -> dict[str, str]:
    """Returns the facts that stand above the curves, by title."""
    source = final_model.source
    device = run.plan.device
    state = run.state
    peak_bytes = max((line["peak_memory_bytes"] for line in step_lines), default=0)
    facts = {
        "Model": source.model.name,
        "Task": source.metadata.task,
        "Weights": f"{source.bits}-bit" if source.bits else "unquantized",
        "Ran on": f"{device.backend}, {device.description}, {device.dtype}",
        "Steps": f"{state.step:,} in {timedelta(seconds=round(training_seconds))}",
        "Adapter from step": f"{final_model.step:,}",
        "Last training loss": f"{state.loss or 0:.4g}",
        "Peak memory": readable(peak_bytes),
    }
    if final_model.calibration and final_model.calibration.temperature != 1:
        facts["Calibration temperature"] = f"{final_model.calibration.temperature:.3g}"
    if run.recipe.teacher:
        facts["Teacher"] = run.recipe.teacher
    counts = state.completion_counts
    if counts.get("drawn"):
        facts["Completions sampled"] = f"{counts['drawn']:,}, of which {counts['cut']:,} were cut off"
    return facts


def _model_output_sections(
    run: TrainingRun,
    final_model: FinalModel,
    training_seconds: float,
    logits: np.ndarray | None,
    forgetting: Forgetting | None,
) -> dict[str, object]:
    """Returns those of `_OPTIONAL_SECTIONS` that apply to the run."""
    session = InferenceSession(final_model.source, run.recipe.machine, {}, run.engine)
    examples = session.task.with_right_answers(run.report_examples)
    if not examples:
        examples = run.report_examples
    if not session.task.output.has_lm_head:
        # These are calibrated, where the engine's are not.
        if final_model.validation and final_model.validation.scores is not None:
            logits = final_model.validation.scores
        return _classifier_sections(run, session, examples, logits)

    completions = final_model.validation.completions if final_model.validation else []
    sections = _scored_completion_sections(run, session, completions)
    if session.engine.holds_whole_model:
        sections |= _sample_answer_sections(run, session, examples, training_seconds, forgetting)
    else:
        notice(
            "The report has no sample answers: they are slow for a model that is not in memory. "
            "`macft compare` shows some."
        )
    return sections


def _classifier_sections(
    run: TrainingRun, session: InferenceSession, examples: Examples, logits: np.ndarray | None
) -> dict[str, object]:
    """Returns the metrics for each label, the confusion matrix, and the worst mistakes."""
    logits = session.results(examples) if logits is None else session.require_finite(logits)
    sections = dict(session.task.details(examples, logits))
    if session.task.result_width > _MAX_LABELS_IN_MATRIX:
        sections["confusion"] = None
    mistakes = []
    for index, mistake in compare.worst_mistakes(session, examples, logits, _MAX_MISTAKES).items():
        images = example_thumbnails(examples, index)
        mistakes.append({**mistake, "place": _place_of_example(run, examples, index), "images": images})
    sections["mistakes"] = mistakes
    return sections


def _scored_completion_sections(
    run: TrainingRun, session: InferenceSession, completions: list[ScoredCompletion]
) -> dict[str, object]:
    """Lists the validation completions with the lowest scores and, if the task has a reward, the highest."""
    worst_first = sorted(completions, key=lambda completion: completion.score)
    if run.task.samples_completions:
        count = min(_MAX_BEST_AND_WORST, (len(completions) + 1) // 2)
        best_first = worst_first[::-1]
        return {
            "mistakes": _completion_rows(session, worst_first[:count]),
            "successes": _completion_rows(session, best_first[:count]),
        }
    # A scorer of the user's may give more than 1.
    full_score = max([1.0, *(completion.score for completion in completions)])
    mistakes = [completion for completion in worst_first if completion.score < full_score]
    return {"mistakes": _completion_rows(session, mistakes[:_MAX_MISTAKES])}


def _completion_rows(session: InferenceSession, completions: list[ScoredCompletion]) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for completion in completions:
        source_row = completion.question.row
        images = completion.question.images
        predicted = completion.text
        if completion.finish_reason == "length":
            predicted += compare.TRUNCATION_MARK
        row: dict[str, object] = {
            "place": _place(source_row.file, source_row.line) if source_row else "",
            "text": session.replies.last_question(completion.question.prompt),
            "expected": completion.expected or "",
            "predicted": predicted,
            "value": completion.score,
            "images": thumbnails(images.records if images else ()),
        }
        rows.append(row)
    return rows


def _sample_answer_sections(
    run: TrainingRun,
    session: InferenceSession,
    examples: Examples,
    training_seconds: float,
    forgetting: Forgetting | None,
) -> dict[str, object]:
    """Answers a few of the data's prompts and a general one, in one batch, with the model before training and after."""
    indices = compare.evenly_spaced(examples, _SAMPLE_ANSWERS)
    is_chat = compare.has_chats(session, examples)
    if is_chat:
        longest_expected = max(_expected_answer_length(examples, index) for index in indices)
        max_tokens = max(run.recipe.train.max_new_tokens, 2 * longest_expected)
    else:
        max_tokens = _PLAIN_TEXT_ANSWER_TOKENS
    max_tokens = min(max_tokens, _ANSWER_TOKENS)
    exchanges = [compare.first_exchange(examples, index, is_chat, max_tokens) for index in indices]
    if forgetting:
        general_tokens = min(_GENERAL_ANSWER_TOKENS, _ANSWER_TOKENS)
        exchanges.append(compare.first_exchange(forgetting.most_changed, 0, is_chat=True, max_tokens=general_tokens))
    seconds = _ANSWER_TIME_SHARE * training_seconds
    seconds = min(max(seconds, _MIN_ANSWER_SECONDS), _MAX_ANSWER_SECONDS)

    answers = compare.compare_completions(session, exchanges, seconds)
    rows: list[dict[str, object]] = []
    for index, answer in zip(indices, answers):
        images = example_thumbnails(examples, index)
        rows.append({**answer, "place": _place_of_example(run, examples, index), "images": images})
    if not forgetting:
        return {"answers": rows}
    return {"answers": rows, "general_answer": {**answers[-1], "prompt": forgetting.most_changed_question}}


def _expected_answer_length(examples: Examples, index: int) -> int:
    first_sequence = examples.spans(index)[0]
    return int(examples.in_answer[first_sequence].sum())


def _place_of_example(run: TrainingRun, examples: Examples, index: int) -> str:
    file, line = run.setup.dataset.reader.place(int(examples.rows[index]))
    return _place(file, line)


def _place(file: str, line: int) -> str:
    return f"{Path(file).name}, line {line}"
