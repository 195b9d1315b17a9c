"""The tables of a mix's sources, which the terminal, the report and a notebook show."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from macft.report.metric_tables import TextTable, with_interval

if TYPE_CHECKING:
    from macft.tasks.datasets.source_summaries import SourceSummary
    from macft.training.source_assessment import SourceResult


def shares_table(sources: Sequence["SourceSummary"]) -> TextTable:
    """Lays out what each source gives to an epoch, and to validation."""
    has_trained_tokens = any(source["trained_tokens"] for source in sources)
    rows = []
    for source in sources:
        tokens = source["trained_tokens"] if has_trained_tokens else source["tokens"]
        row = [source["name"], f"{source['rows']['train']:,}", f"{source['rows']['valid']:,}"]
        if source["examples"]:
            row += [f"{source['repeat']:.4g}", f"{source['examples']:,}"]
            row += ["not yet known", "–"] if tokens is None else [f"{tokens:,}", f"{source['share']:.1%}"]
        else:
            row += ["–"] * 4
        rows.append([*row, "; ".join(source["recognised"])])
    tokens_title = "Trained tokens" if has_trained_tokens else "Tokens"
    return TextTable(["Source", "Rows", "Validation", "Repeat", "Examples", tokens_title, "Share", "Shape"], rows)


def by_source_table(sources: Sequence["SourceResult"]) -> TextTable:
    """Lays out each source's validation metrics, before training and after. It is empty if none has any."""
    rows = []
    has_validation = any(source["measures"] for source in sources)
    for source in sources:
        if has_validation and not source["rows"]["valid"]:
            rows.append([source["name"], "–", "–", "–", "0", "not validated"])
        for name, metric in source["measures"].items():
            before = with_interval(metric["before"], metric["before_interval"])
            after = with_interval(metric["after"], metric["after_interval"])
            rows.append([source["name"], name, before, after, f"{metric['rows']:,}", metric["change"]])
    return TextTable(["Source", "Validation", "Before (95%)", "After (95%)", "Rows", "Change"], rows)
