"""Judges whether a run helped: each validation metric before and after, and what the user should be warned of."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, TypedDict

from macft.errors import counted
from macft.recipe import Train
from macft.runs.trainer_state import TrainerState
from macft.tasks.datasets.dataset import Dataset
from macft.tasks.metrics.confidence_intervals import Measure, Measures

# Each of these moves with another metric, so a warning about it would only repeat that one's.
_REDUNDANT_METRICS = ("perplexity", "reward_margin", "hamming_loss", "pearson", "rmse", "mae")
# The shares of the sampled completions from which the user is warned.
_MAX_SHARE_WITH_EQUAL_REWARDS = 0.85
_MAX_SHARE_TRUNCATED = 0.25
# How far the metric may decline after the best step, as a share of its value, before the user is warned.
# The best checkpoint is kept, so a smaller decline costs only some time.
_MAX_DECLINE_AFTER_BEST = 0.1
# After a divergence, the learning rate to suggest is a tenth of the run's, and at most a usual one for LoRA.
_MAX_SUGGESTED_LEARNING_RATE = 3e-4

_WITHIN_NOISE = "within noise"
_NOT_HELD_OUT = "not held out"
_OPENING_BY_CHANGE = {
    "better": "Validation is better than before",
    "worse": "Validation is worse than before",
    _WITHIN_NOISE: "Validation changed only within noise",
    _NOT_HELD_OUT: "Validation used rows that were trained on",
}


class MetricChange(TypedDict):
    """One validation metric before training and after it, with 95% confidence intervals."""

    before: float
    after: float
    before_interval: list[float] | None
    after_interval: list[float] | None
    rows: int
    change: str
    """One of `better`, `worse`, `within noise` and `not held out`, or for the general loss `slightly worse`."""


class Assessment(TypedDict):
    """The part of a run's result that says whether it helped."""

    verdict: str
    """The conclusion, in one sentence. A second follows if the model forgot."""
    start: dict[str, float]
    """The validation metrics before training."""
    measures: dict[str, MetricChange]
    warnings: list[str]
    diverged: bool


class _BeforeAndAfter(NamedTuple):
    before: Measure
    after: Measure


def assess(state: TrainerState, settings: Train, kept_step: int, final: Measures, dataset: Dataset) -> Assessment:
    """Compares `final`, the validation of the checkpoint of `kept_step`, with the validation before training."""
    initial = state.evaluations.get(0, {})
    pairs = _paired(initial, final)
    changes = metric_changes(initial, final, dataset)
    overlap = dataset.overlap

    warnings = []
    if state.divergence:
        warnings.append(_divergence_warning(state.divergence, settings, kept_step))
    else:
        warnings.extend(_no_improvement_warnings(pairs, settings))
    if overlap:
        warnings.append(overlap.description)
    if not state.divergence:
        warnings.extend(_checkpoint_choice_warnings(state, settings, kept_step))
        warnings.extend(sampling_warnings(state, settings))

    return Assessment(
        verdict=_verdict(changes, headline_metrics(settings, dataset)),
        start={f"valid_{name}": measure.value for name, measure in initial.items()},
        measures=changes,
        warnings=warnings,
        diverged=bool(state.divergence),
    )


def headline_metrics(settings: Train, dataset: Dataset) -> list[str]:
    """Returns the names of the metrics that say whether the run helped. It may not have them all."""
    return list(dict.fromkeys([settings.best_by, dataset.task.main_metric, "score"]))


def metric_changes(initial: Measures, final: Measures, dataset: Dataset) -> dict[str, MetricChange]:
    """Judges each metric that was measured both before training and after it."""
    is_held_out = dataset.overlap is None or dataset.overlap.are_left_out
    return {name: _metric_change(pair, is_held_out) for name, pair in _paired(initial, final).items()}


def _paired(initial: Measures, final: Measures) -> dict[str, _BeforeAndAfter]:
    pairs = {}
    for name, before in _with_ties_as_chance(initial).items():
        # A resumed run may have the same rows in other sources.
        if name in final and len(final[name].replicates) == len(before.replicates):
            pairs[name] = _BeforeAndAfter(before, final[name])
    return pairs


def _with_ties_as_chance(initial: Measures) -> Measures:
    """Counts tied preference pairs as an accuracy of 50%.

    DPO begins with every pair tied. That is measured as an accuracy of 0, which any change at all would beat.
    """
    margin = initial.get("reward_margin")
    if margin is None or abs(margin.value) > 1e-4:
        return initial
    accuracy = initial["reward_accuracy"]
    chance = replace(accuracy, value=0.5, replicates=[0.5] * len(accuracy.replicates))
    return initial | {"reward_accuracy": chance}


def _metric_change(pair: _BeforeAndAfter, is_held_out: bool) -> MetricChange:
    change: str = pair.after.change_from(pair.before)
    # A gain on rows that were trained on may be memorization.
    if change == "better" and not is_held_out:
        change = _NOT_HELD_OUT
    return described_change(pair.before, pair.after, change)


def described_change(before: Measure, after: Measure, change: str) -> MetricChange:
    return MetricChange(
        before=before.value,
        after=after.value,
        before_interval=before.interval,
        after_interval=after.interval,
        rows=after.rows,
        change=change,
    )


def _verdict(changes: dict[str, MetricChange], headline_names: list[str]) -> str:
    """Sums up the headline metrics in one sentence."""
    headline = {name: changes[name] for name in headline_names if name in changes}
    if not headline:
        return "There was no validation data, so the effect of training was not measured."

    significant_changes = {metric["change"] for metric in headline.values()} - {_WITHIN_NOISE}
    if not significant_changes:
        opening = _OPENING_BY_CHANGE[_WITHIN_NOISE]
    elif len(significant_changes) == 1:
        opening = _OPENING_BY_CHANGE[significant_changes.pop()]
    else:
        opening = "Validation is mixed"
    movements = [described_movement(name, metric["before"], metric["after"]) for name, metric in headline.items()]
    rows = max(metric["rows"] for metric in headline.values())
    return f"{opening}: on {counted(rows, 'row')}, {' and '.join(movements)}."


def described_movement(name: str, before: float, after: float) -> str:
    return f"{name} went from {before:.3g} to {after:.3g}"


def sampling_warnings(state: TrainerState, settings: Train) -> Iterator[str]:
    """Warns of sampled completions that teach little: those with equal rewards, and those that were truncated."""
    sampled = state.completion_counts.get("drawn", 0)
    truncated = state.completion_counts.get("cut", 0)
    equally_rewarded = state.completion_counts.get("equal", 0)
    if equally_rewarded > _MAX_SHARE_WITH_EQUAL_REWARDS * sampled:
        yield (
            f"In {equally_rewarded / sampled:.0%} of the groups, all completions got the same reward, "
            "which gives no gradient. Try a partial-credit reward, easier or harder prompts, "
            "or a higher train.temperature or train.group_size."
        )
    if truncated > _MAX_SHARE_TRUNCATED * sampled:
        yield (
            f"{truncated:,} of {sampled:,} completions were cut off at "
            f"train.max_new_tokens={settings.max_new_tokens}, and rewarded unfinished."
        )


def _divergence_warning(evidence: str, settings: Train, kept_step: int) -> str:
    assert settings.learning_rate != "auto"
    if kept_step > 0:
        kept_weights = f"its best checkpoint, of step {kept_step:,}"
    else:
        kept_weights = "the initial adapter, since no checkpoint was better"
    suggested_rate = min(settings.learning_rate / 10, _MAX_SUGGESTED_LEARNING_RATE)
    return (
        f"Training has diverged: {evidence}. It was stopped, and keeps {kept_weights}. "
        f"Try train.learning_rate={suggested_rate:g}, with another output or --overwrite."
    )


def _no_improvement_warnings(pairs: dict[str, _BeforeAndAfter], settings: Train) -> Iterator[str]:
    """Warns of metrics that are worse than before training, and of important ones that are not clearly better."""
    for name, (before, after) in pairs.items():
        chooses_checkpoint = name == settings.best_by
        if name in _REDUNDANT_METRICS and not chooses_checkpoint:
            continue
        change = after.change_from(before)
        movement = described_movement(name, before.value, after.value)
        has_declined = after.gain_over(before) < -1e-6

        if change == "worse" or (chooses_checkpoint and has_declined):
            if change != "worse":
                movement += f", though on {after.rows:,} rows that is within noise"
            yield (
                f"Validation got worse: {movement}. Try a lower train.learning_rate, fewer epochs or more data, "
                "and check that the validation rows are like the training rows."
            )
        elif change == _WITHIN_NOISE and (chooses_checkpoint or name in ("score", "reward")):
            yield (
                f"The change is within noise: on {after.rows:,} validation rows, {movement}. "
                "Use more validation rows (data.valid), train for longer (--extend), or raise train.learning_rate."
            )


def _checkpoint_choice_warnings(state: TrainerState, settings: Train, kept_step: int) -> Iterator[str]:
    """Warns of overfitting after the step that was kept, and of other steps that were better by another metric."""
    last_evaluation = state.evaluations.get(state.evaluated_step, {})
    for name, at_kept_step in state.evaluations.get(kept_step, {}).items():
        if name == settings.best_by:
            at_last_step = last_evaluation.get(name)
            if at_last_step and _has_declined_much(at_kept_step, at_last_step):
                movement = described_movement(name, at_kept_step.value, at_last_step.value)
                yield (
                    f"Validation got worse after step {kept_step:,}: {movement} by step {state.evaluated_step:,}. "
                    f"The adapter is from step {kept_step:,}. Fewer epochs or more data may help."
                )
            continue

        best_step = state.best_step_by(name)
        if best_step is None or name == "loss" or name in _REDUNDANT_METRICS:
            continue
        at_best_step = state.evaluations[best_step][name]
        if at_best_step.change_from(at_kept_step) == "better":
            yield (
                f"Step {best_step:,} had a clearly better {name}: {at_best_step.value:.3g}, "
                f"against {at_kept_step.value:.3g} at step {kept_step:,}, which was kept for its {settings.best_by}. "
                f"train.best_by={name} chooses by that."
            )


def _has_declined_much(best: Measure, last: Measure) -> bool:
    is_significant = last.change_from(best) == "worse"
    return is_significant and best.gain_over(last) > _MAX_DECLINE_AFTER_BEST * abs(best.value)
