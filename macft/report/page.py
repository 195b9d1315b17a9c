"""report.html: one file, with no script and nothing to fetch."""

from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from macft.errors import MacftError
from macft.files import encoded, readable
from macft.inference import comparison
from macft.inference.runner import Runner
from macft.inference.scoring import Scored
from macft.notices import notice
from macft.report.charts import training_charts
from macft.report.rendering import rendered
from macft.report.tables import measures_table
from macft.runs.folder import REPORT, read_metrics
from macft.tasks.classifier import Classifier
from macft.training.publishing import Published
from macft.training.session import Session

_ANSWERS, _ANSWER_TOKENS, _MISTAKES = 3, 2048, 15
_MOST_LABELS_IN_MATRIX = 100
# Sample answers may take this share of the time that training took, within these bounds in seconds.
_ANSWER_TIME_SHARE, _ANSWER_SECONDS = 0.15, (60, 300)


def write_report(session: Session, kept: Published, result: dict[str, Any], logits: np.ndarray | None = None) -> None:
    """`logits` are a classifier's, where other ranks were needed for them."""
    run, device, source = kept.source.run, session.plan.device, kept.source
    assert run and session.folder
    records = read_metrics(run)
    steps = [record for record in records if "loss" in record]
    seconds = sum(record["seconds"] for record in steps)
    facts = {
        "Model": source.model.name,
        "Task": source.metadata.task,
        "Weights": f"{source.bits}-bit" if source.bits else "unquantized",
        "Ran on": f"{device.backend}, {device.description}, {device.dtype}",
        "Steps": f"{session.progress.step:,} in {timedelta(seconds=round(seconds))}",
        "Adapter from step": f"{kept.step:,}",
        "Last training loss": f"{session.progress.loss or 0:.4g}",
        "Peak memory": readable(max((record["peak_memory_bytes"] for record in steps), default=0)),
    }
    if drawn := session.progress.answers.get("drawn"):
        facts["Completions sampled"] = f"{drawn:,}, of which {session.progress.answers['cut']:,} were cut off"
    findings: dict[str, Any] = dict.fromkeys(("answers", "per_label", "confusion", "labels", "mistakes", "successes"))
    try:
        findings |= _findings(session, kept, seconds, logits)
    except MacftError as error:
        notice(f"The report leaves out the model's answers. {error}")
    page = rendered(
        "report.html",
        name=session.folder.output.name,
        facts=facts,
        measures=measures_table(result["measures"]),
        verdict=result["verdict"],
        warnings=result["warnings"],
        charts=training_charts(records, session.plan.footprint.total),
        recipe=session.folder.recipe_text,
        unused=list(session.setup.dataset.reading.unused.values()),
        skipped=Counter(entry.reason for entry in session.setup.dataset.reading.skipped).most_common(20),
        held_out=session.valid is not None,
        **findings,
    )
    with session.folder.staged(REPORT) as draft:
        draft.write_bytes(encoded(page))


def _findings(session: Session, kept: Published, seconds: float, logits: np.ndarray | None) -> dict[str, Any]:
    examples, recipe = session.reported, session.setup.recipe
    runner = Runner(kept.source, recipe.machine, {}, session.engine)
    examples = runner.task.with_right_answers(examples) or examples

    def place(index: int) -> str:
        return _place(*session.setup.dataset.reading.place(int(examples.rows[index])))

    if isinstance(runner.task, Classifier):
        logits = runner.results(examples) if logits is None else runner.finite(logits)
        findings: dict[str, Any] = runner.task.details(examples, logits)
        worst = comparison.worst_mistakes(runner, examples, logits, _MISTAKES)
        findings["mistakes"] = [mistake | {"place": place(index)} for index, mistake in worst.items()]
        return findings | ({"confusion": None} if len(runner.task.labels) > _MOST_LABELS_IN_MATRIX else {})
    ranked = sorted(kept.validation.answers if kept.validation else [], key=lambda own: own.score)
    if session.setup.dataset.task.samples_completions:
        count = min(_MISTAKES // 3, (len(ranked) + 1) // 2)
        listed = {"mistakes": _listed(runner, ranked[:count]), "successes": _listed(runner, ranked[::-1][:count])}
    else:
        full = max([1.0, *(own.score for own in ranked)])
        listed = {"mistakes": _listed(runner, [own for own in ranked if own.score < full][:_MISTAKES])}
    if not runner.engine.is_whole:
        notice(
            "The report has no sample answers: they are slow for a model that is not in memory. `macft compare` has."
        )
        return listed
    allowed = min(max(_ANSWER_TIME_SHARE * seconds, _ANSWER_SECONDS[0]), _ANSWER_SECONDS[1])
    shown = comparison.spread_over(examples, _ANSWERS)
    longest = max(int(examples.in_answer[examples.spans(index)[0]].sum()) for index in shown)
    tokens = (
        min(_ANSWER_TOKENS, max(recipe.train.max_new_tokens, 2 * longest))
        if comparison.has_chats(runner, examples)
        else min(_ANSWER_TOKENS, 64)
    )
    answers = comparison.answers(runner, examples, shown, tokens, allowed)
    return listed | {"answers": [own | {"place": place(index)} for own, index in zip(answers, shown)]}


def _listed(runner: Runner, scored: list[Scored]) -> list[dict[str, Any]]:
    return [
        {
            "place": _place(own.question.row.file, own.question.row.line) if own.question.row else "",
            "text": runner.replies.last_question(own.question.prompt),
            "expected": own.expected or "",
            "predicted": own.text + comparison.CUT_SHORT * (own.finish_reason == "length"),
            "value": own.score,
        }
        for own in scored
    ]


def _place(file: str, line: int) -> str:
    return f"{Path(file).name}, line {line}"
