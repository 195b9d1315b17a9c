"""Whether a run helped: each measure before and after, and what the user should be warned of."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from macft.errors import MacftError
from macft.recipe import Train
from macft.runs.progress import Progress
from macft.tasks.dataset import Dataset
from macft.tasks.measures import Measure, Measures
from macft.tasks.reading import counted

_SAME_AS_ANOTHER = ("perplexity", "reward_margin", "hamming_loss")
_NEARLY_ALL, _MANY = 0.85, 0.25
_DECLINE_THAT_MATTERS = 0.1
"""After the best step, as a share of the measure. The best checkpoint is kept, so less costs only some time."""
_NOT_HELD_OUT = "not held out"
_OPENINGS = {
    "better": "Validation is better than before",
    "worse": "Validation is worse than before",
    "within noise": "Validation changed only within noise",
    _NOT_HELD_OUT: "Validation used rows that were trained on",
}


class Diverged(MacftError):
    """The run has ended, and has a result."""

    def __init__(self, result: dict[str, Any]) -> None:
        super().__init__(result["warnings"][0])
        self.result = result


def verdict(progress: Progress, settings: Train, step: int, after: Measures, dataset: Dataset) -> dict[str, Any]:
    """For the checkpoint of `step`, whose measures are `after`."""
    start = progress.evaluations.get(0, {})
    pairs = {name: (own, after[name]) for name, own in _with_ties_as_chance(start).items() if name in after}
    measures: dict[str, dict[str, Any]] = {
        name: {
            "before": before.value,
            "after": own.value,
            "before_interval": before.interval,
            "after_interval": own.interval,
            "rows": own.rows,
            "change": own.change_from(before),
        }
        for name, (before, own) in pairs.items()
    }
    overlap = dataset.overlap
    if overlap and not overlap.are_left_out:
        for own in measures.values():
            own["change"] = _NOT_HELD_OUT if own["change"] == "better" else own["change"]
    about_rows = [overlap.description] if overlap else []
    if progress.divergence:
        warnings = [_diverged(progress.divergence, settings, step), *about_rows]
    else:
        warnings = [*_since_the_start(pairs, settings), *about_rows, *_beside_other_steps(progress, settings, step)]
        warnings += about_answers(progress, settings)
    values = {f"valid_{name}": own.value for name, own in start.items()}
    return {
        "verdict": _in_a_sentence(measures, [settings.best_by, dataset.task.main_measure, "score"]),
        "start": values,
        "measures": measures,
        "warnings": warnings,
        "diverged": bool(progress.divergence),
    }


def _in_a_sentence(measures: dict[str, dict[str, Any]], leading: list[str]) -> str:
    shown = {name: measures[name] for name in leading if name in measures}
    if not shown:
        return "There was no validation data, so the effect of training was not measured."
    changes = {own["change"] for own in shown.values()} - {"within noise"}
    opening = "Validation is mixed" if len(changes) > 1 else _OPENINGS[next(iter(changes), "within noise")]
    moves = " and ".join(f"{name} went from {own['before']:.3g} to {own['after']:.3g}" for name, own in shown.items())
    rows = max(own["rows"] for own in shown.values())
    return f"{opening}: on {counted(rows, 'row')}, {moves}."


def _with_ties_as_chance(start: Measures) -> Measures:
    """DPO begins with every pair tied. That counts as an accuracy of 0, which any change at all would beat."""
    if "reward_margin" not in start or abs(start["reward_margin"].value) > 1e-4:
        return start
    tied = start["reward_accuracy"]
    return start | {"reward_accuracy": replace(tied, value=0.5, replicates=[0.5] * len(tied.replicates))}


def about_answers(progress: Progress, settings: Train) -> Iterator[str]:
    drawn, cut, equal = (progress.answers.get(name, 0) for name in ("drawn", "cut", "equal"))
    if equal > _NEARLY_ALL * drawn:
        yield (
            f"In {equal / drawn:.0%} of the groups, all completions got the same reward, which gives no "
            "gradient. Try a partial-credit reward, easier or harder prompts, or a higher train.temperature or "
            "train.group_size."
        )
    if cut > _MANY * drawn:
        limit = f"train.max_new_tokens={settings.max_new_tokens}"
        yield f"{cut:,} of {drawn:,} completions were cut off at {limit}, and rewarded unfinished."


def _diverged(evidence: str, settings: Train, step: int) -> str:
    assert settings.learning_rate != "auto"
    kept = f"its best checkpoint, of step {step:,}" if step else "the initial adapter, since no checkpoint was better"
    return (
        f"Training has diverged: {evidence}. It was stopped, and keeps {kept}. "
        f"Try train.learning_rate={min(settings.learning_rate / 10, 3e-4):g}, with another output or --overwrite."
    )


def _since_the_start(pairs: dict[str, tuple[Measure, Measure]], settings: Train) -> Iterator[str]:
    for name, (before, after) in pairs.items():
        change, is_chosen = after.change_from(before), name == settings.best_by
        moved = f"{name} went from {before.value:.3g} to {after.value:.3g}"
        if name in _SAME_AS_ANOTHER and not is_chosen:
            continue
        if change == "worse" or (is_chosen and after.gain_over(before) < -1e-6):
            doubt = "" if change == "worse" else f", though on {after.rows:,} rows that is within noise"
            yield (
                f"Validation got worse: {moved}{doubt}. Try a lower train.learning_rate, fewer epochs or more data, "
                "and check that the validation rows are like the training rows."
            )
        elif change == "within noise" and (is_chosen or name in ("score", "reward")):
            yield (
                f"The change is within noise: on {after.rows:,} validation rows, {moved}. "
                "Use more validation rows (data.valid), train for longer (--extend), or raise train.learning_rate."
            )


def _beside_other_steps(progress: Progress, settings: Train, step: int) -> Iterator[str]:
    kept, last = progress.evaluations.get(step, {}), progress.evaluations.get(progress.evaluated_step, {})
    for name, own in kept.items():
        leader = progress.leader(name)
        has_declined = name in last and last[name].change_from(own) == "worse"
        if (
            name == settings.best_by
            and has_declined
            and own.gain_over(last[name]) > _DECLINE_THAT_MATTERS * abs(own.value)
        ):
            yield (
                f"Validation got worse after step {step:,}: {name} went from {own.value:.3g} to {last[name].value:.3g} "
                f"by step {progress.evaluated_step:,}. The adapter is from step {step:,}. "
                "Fewer epochs or more data may help."
            )
        elif leader and name not in (settings.best_by, "loss", *_SAME_AS_ANOTHER):
            other = progress.evaluations[leader][name]
            if other.change_from(own) == "better":
                yield (
                    f"Step {leader:,} had a clearly better {name}: {other.value:.3g}, against {own.value:.3g} at step "
                    f"{step:,}, which was kept for its {settings.best_by}. train.best_by={name} chooses by that."
                )
