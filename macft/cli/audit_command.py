"""The command `audit`, and how it prints its result."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from macft.cli.common import BaseOption, JsonFlag, OverwriteFlag, SettingArguments, command_result, open_session
from macft.json_types import JsonObject

if TYPE_CHECKING:
    from macft.inference.audit import Audit

_ROWS_LISTED = 20
_MAX_TEXT_LENGTH = 60
_MAX_LABEL_LENGTH = 60


def audit(
    source: Annotated[
        str, typer.Argument(metavar="RUN", help="A run folder. With --data, also an adapter or a model.")
    ],
    settings: SettingArguments = None,
    data: Annotated[
        str | None,
        typer.Option("--data", metavar="FILE", help="The rows to audit. By default, the run's own data."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write all the rows, the most doubtful first, to a .csv, .tsv or .jsonl file."
        ),
    ] = None,
    overwrite: OverwriteFlag = False,
    base: BaseOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List the rows that are most likely mislabelled, each with its line and a suggestion.

    \b
    macft audit runs/reviews
    macft audit runs/reviews --data test.csv --out doubtful.csv
    """
    with command_result(as_json) as result:
        from macft.inference.audit import audit as run_audit
        from macft.inference.audit import data_to_audit
        from macft.inference.data_files.results import result_file

        session = open_session(source, base, settings)
        parts = data_to_audit(session, data)
        output = None
        if out:
            data_files = [part for part in parts if isinstance(part, Path)]
            output = result_file(out, overwrite, [*session.data.input_files(data), *data_files])
        outcome = run_audit(session, parts, is_runs_own=data is None)
        result.update(outcome.as_json())
        if not as_json:
            _print_audit(result, outcome)
        if output:
            outcome.write(output)
            print(f"Wrote all {len(outcome.suspects):,} rows to {out}, the most doubtful first")


def _print_audit(result: JsonObject, outcome: "Audit") -> None:
    from macft.cli.printing import print_table

    entries = result["rows"]
    rows = []
    for entry, text in zip(entries, outcome.texts(_ROWS_LISTED)):
        place = f"{Path(entry['file']).name}:{entry['line']}"
        label = _in_brief(entry["label"])
        if "word" in entry:
            label = f"{entry['word']}: {label}"
        start_of_text = " ".join(text.split())[:_MAX_TEXT_LENGTH]
        rows.append((place, f"{entry['confidence']:.2f}", label, _in_brief(entry["suggested"]), start_of_text))
    print_table(rows, ("Row", "Wrong", "Label", "Suggested", "Text"))
    print(f"{result['likely_wrong']:,} of the {len(entries):,} rows are more likely wrong than right.")


def _in_brief(label: object) -> str:
    """Writes out a label, a number, a list of labels, or numbers by their targets' names."""
    if isinstance(label, dict):
        return ", ".join(f"{name} {_in_brief(value)}" for name, value in label.items())
    if isinstance(label, list):
        return ", ".join(map(_in_brief, label)) or "none"
    if isinstance(label, float):
        return f"{label:.6g}"
    return str(label)[:_MAX_LABEL_LENGTH]
