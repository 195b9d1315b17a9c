"""Judges what a run did for each source of its mix, since a gain on the whole can hide a loss on a small part."""

from collections.abc import Iterator
from typing import TypedDict

from macft.tasks.datasets.replay import users_mix
from macft.training.assessment import MetricChange, described_movement, headline_metrics, metric_changes
from macft.training.training_run import TrainingRun
from macft.training.validation import ValidationResult


class SourceResult(TypedDict):
    """One source in a run's result."""

    name: str
    repeat: float
    rows: dict[str, int]
    """The number of its rows in each split."""
    measures: dict[str, MetricChange]
    """The run's main metrics on its validation rows. It is empty for a source that has none."""


def assess_sources(run: TrainingRun, final: ValidationResult | None) -> list[SourceResult]:
    """Compares each source's validation of the checkpoint that was kept with that before training.

    A run that has only one source gets an empty list.
    """
    dataset = run.setup.dataset
    mix = users_mix(dataset.mix)
    if not mix.is_mixed:
        return []
    final_by_name = final.by_source if final else {}
    # They are matched by their places, since a file may have been renamed before a resume.
    initial_by_name = dict(zip(final_by_name, run.state.initial_by_source))
    train_rows = mix.row_counts(dataset.train_without_replay)
    valid_rows = mix.row_counts(dataset.valid)

    results = []
    for index, source in enumerate(mix.sources):
        initial = initial_by_name.get(source.name, {})
        changes = metric_changes(initial, final_by_name.get(source.name, {}), dataset)
        measures = {name: changes[name] for name in headline_metrics(run.recipe.train, dataset) if name in changes}
        rows = {"train": train_rows[index], "valid": valid_rows[index]}
        results.append(SourceResult(name=source.name, repeat=source.repeat, rows=rows, measures=measures))
    return results


def source_warnings(sources: list[SourceResult], overall: dict[str, MetricChange]) -> Iterator[str]:
    """Warns of each source that got clearly worse by a metric by which the whole did not."""
    for source in sources:
        for name, change in source["measures"].items():
            if change["change"] != "worse" or (name in overall and overall[name]["change"] == "worse"):
                continue
            advice = "Raise its repeat" if source["rows"]["train"] else "Add rows like it to data.train"
            movement = described_movement(name, change["before"], change["after"])
            yield (
                f"Validation on {source['name']} got worse: {movement}. "
                f"{advice}, or check that the sources do not contradict each other."
            )
            break
