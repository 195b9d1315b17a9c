"""A classifier's accuracy against coverage and its most confused labels, as the terminal and the report show them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from macft.report.metric_tables import TextTable

if TYPE_CHECKING:
    from macft.tasks.metrics.calibration import Coverage
    from macft.tasks.metrics.classification import ConfusedPair

_USUAL_MIN_CONFIDENCE = 0.9


def coverage_summary(entries: Sequence["Coverage"]) -> str:
    """Puts one line of the table into words: that of 0.9, or else of the highest threshold that some rows reach."""
    candidates = [entry for entry in entries if entry["rows"] and entry["min_confidence"] <= _USUAL_MIN_CONFIDENCE]
    entry = candidates[-1]
    if entry["min_confidence"] == 0:
        return f"No row reaches a confidence of {entries[1]['min_confidence']:g}."
    return (
        f"At a confidence of {entry['min_confidence']:g} it answers {entry['coverage']:.0%} of the rows, "
        f"{entry['accuracy']:.1%} of them rightly."
    )


def coverage_table(entries: Sequence["Coverage"]) -> TextTable:
    """Lays out a row for each threshold that some rows reach."""
    rows = []
    for entry in entries:
        if not entry["rows"]:
            continue
        accuracy = f"{entry['accuracy']:.1%}"
        if entry["interval"]:
            low, high = entry["interval"]
            accuracy += f" ({low:.1%} to {high:.1%})"
        rows.append([f"{entry['min_confidence']:g}", f"{entry['rows']:,}", f"{entry['coverage']:.1%}", accuracy])
    return TextTable(["Min. confidence", "Rows", "Answered", "Right (95%)"], rows)


def confused_pairs_table(pairs: Sequence["ConfusedPair"]) -> TextTable:
    """Lays out a row for each pair of a true label and the label that was predicted in its place."""
    rows = [[pair["expected"], pair["predicted"], f"{pair['rows']:,} of {pair['support']:,}"] for pair in pairs]
    return TextTable(["True label", "Taken for", "Rows"], rows)
