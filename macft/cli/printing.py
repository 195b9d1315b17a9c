"""Results laid out for people. Colour is used in a terminal only."""

import os
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from macft.files import readable
from macft.models.tokenization.tokenizer import Tokenizer
from macft.notices import printable
from macft.ownership.records import MODEL, result_folder
from macft.planning.duration import in_words
from macft.report.tables import measures_table, runs_table, with_interval

_MOST_LISTED, _MOST_LABELS_IN_MATRIX, _BAR_WIDTH, _MOST_CHARACTERS = 10, 12, 30, 1200
_MOST_LABELS = 100


def table(rows: Iterable[Sequence[Any]], header: Sequence[str] = ()) -> None:
    grid = Table(
        *(Column(Text(printable(title))) for title in header), box=None, show_header=bool(header), pad_edge=False
    )
    for row in rows:
        grid.add_row(*(Text(printable(f"{cell:.4g}" if isinstance(cell, float) else str(cell))) for cell in row))
    for column in grid.columns:
        column.overflow = "fold"
    console = Console() if Console().is_terminal else Console(width=160)
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def scores(result: dict[str, Any], main: str) -> None:
    rows = [(name, f"{value:.4g}") for name, value in result.items() if isinstance(value, float) and name != main]
    rows.append(
        (main, f"{with_interval(result[main], result['interval'])}: the 95% interval, on {result['rows']:,} rows")
    )
    if base := result.get("untuned"):
        rows.append((f"base model {main}", with_interval(base[main], base["interval"])))
    table(rows)
    if base:
        is_noise = base["change"] == "within noise"
        print("The change is within noise." if is_noise else f"The tuned model scores {base['change']} than the base.")
    if "per_label" in result:
        print()
        cells = (["–" if value is None else value for value in row.values()] for row in result["per_label"])
        table(cells, list(result["per_label"][0]))
    if "confusion" in result and len(result["labels"]) <= _MOST_LABELS_IN_MATRIX:
        print("\nConfusion matrix (rows are true labels, columns are predictions)")
        table(([label, *row] for label, row in zip(result["labels"], result["confusion"])), ["", *result["labels"]])


def finished_run(result: dict[str, Any]) -> None:
    path = Path(result["output"])
    run = shlex.quote(os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path))
    if result["verdict"]:
        print(result["verdict"])
    print(f"Done after {result['steps']:,} steps: {', '.join(f'{k} {v:.4g}' for k, v in result['metrics'].items())}")
    if result["measures"]:
        header, rows = measures_table(result["measures"])
        table(rows, header)
    _warnings(result)
    print(f"Model:   {run}/model" if result_folder(path).name == MODEL else f"Adapter: {run}/adapter")
    if (path / "report.html").is_file():
        print(f"Report:  {run}/report.html")
    if "url" in result:
        print(f"Pushed:  {result['url']}")
    if result["next"]:
        print("\n  macft ".join(["Next:", *(command.replace("RUN", run, 1) for command in result["next"])]))


def runs(result: dict[str, Any]) -> None:
    header, rows = runs_table(result)
    table(rows, header)
    _warnings(result)
    if result["best"]:
        print(printable(f"Best by validation {result['best_by']}: {result['best']}"))
    print(printable(f"Report: {result['page']}"))


def plan(result: dict[str, Any]) -> None:
    weights = "unquantized" if result["quantize"] == "none" else f"{result['quantize']}-bit"
    print(f"{result['backend']} on {result['device']}, in {result['dtype']}, with {weights} weights")
    support = "verified" if result["support"] == "verified" else "not verified, and is checked on loading"
    print(f"The model's family is {support}.\n")
    parts = [(name.replace("_", " "), size) for name, size in result["memory"].items()]
    totals = [("peak", result["peak_bytes"]), ("budget", result["budget_bytes"])]
    _bars([(name, readable(size).rjust(10), size) for name, size in parts + totals])
    print("\n" + " ".join(f"machine.{key}={str(value).lower()}" for key, value in result["machine"].items()))
    longest, most = result["longest_example"], result["longest_that_fits"]
    print(f"The longest example has {longest:,} tokens, and up to {most:,} would fit.")
    if result["fits"]:
        basis = "measured here" if result["rates"] == "measured" else "estimated from the hardware's specifications"
        time = f", and about {in_words(result['seconds'])} ({basis})" if result["seconds"] else ""
        print(f"It needs {readable(result['disk_bytes'])} of disk{time}.")
        streamed = result["machine"]["stream"]
        how = f", with {streamed} of its {result['blocks']} layers streamed from disk" if streamed else ""
        print(f"It fits{how}.")


def data(result: dict[str, Any], tokenizer: Tokenizer) -> None:
    console = Console(soft_wrap=True)
    for example in result["examples"]:
        facts = [example["split"], f"{len(example['tokens'])} tokens", example.get("note")]
        console.print(Text(printable(f"── {_place(example)} ({', '.join(filter(None, facts))})"), "dim"))
        if "labels" in example:
            labels = printable(", ".join(example["labels"]) or "no label")
            console.print(Text.assemble(_shortened(tokenizer.decode(example["tokens"])), " → ", (labels, "green")))
        else:
            console.print(_coloured(example, tokenizer, console.is_terminal))
        if "rejected" in example:
            console.print(
                Text("rejected:", "dim"), _coloured(example["rejected"], tokenizer, console.is_terminal), sep="\n"
            )
    if "trained_tokens" in result:
        marking = "green" if console.is_terminal else "between ⟦ and ⟧"
        print(f"\nTokens in the loss are {marking}: {result['trained_tokens']:,} of {result['tokens']:,}.")
    print(f"\nExamples by length in tokens (the limit is {result['max_length']:,})")
    _bars([(f"{row['from']:,}–{row['to']:,}", f"{row['examples']:,}", row["examples"]) for row in result["lengths"]])
    if "label_counts" in result:
        print("\nTraining rows by label")
        counts = Counter(result["label_counts"])
        shown = counts.items() if len(counts) <= _MOST_LABELS else counts.most_common(_MOST_LABELS)
        _bars([(label[:200], f"{count:,}", count) for label, count in shown])
        if len(counts) > _MOST_LABELS:
            print(f"… and {len(counts) - _MOST_LABELS:,} rarer ones. --json lists them all")
    titles = {
        "unused": "Not used",
        "skipped": "Skipped",
        "duplicates": "Duplicate rows",
        "in_train_and_valid": "In both train and validation",
    }
    print()
    for key, title in titles.items():
        print(f"{title}: {len(result[key]):,}")
        for entry in result[key][:_MOST_LISTED]:
            print(printable(f"  {_place(entry)}{_remark(entry)}"))
        if len(result[key]) > _MOST_LISTED:
            print("  … --json lists them all")


def comparison(result: dict[str, Any]) -> None:
    names = [name for name, value in result["tuned"].items() if isinstance(value, float)]
    if names:
        table(((name, result["base"][name], result["tuned"][name]) for name in names), ("", "base", "tuned"))
    for entry in result["answers"]:
        print(f"\n── {printable(entry['prompt'][-400:].strip())}")
        table([(entry["base"], entry["tuned"])], ("base", "tuned"))
    if result["drift"]:
        print("\nWords whose contextual embeddings moved most (cosine distance)")
        _bars([(row["word"], f"{row['distance']:.4f}", row["distance"]) for row in result["drift"][: 2 * _MOST_LISTED]])
        print(f"Plot: {result['plot']}")


def diagnosis(result: dict[str, Any]) -> None:
    if result["backend"]:
        budget = readable(result["budget_bytes"])
        print(f"macft would use {result['backend']} on {result['device']}, in {result['dtype']}, within {budget}.")
    print("It uses the first of these that is available:\n")
    table(result["considered"].items())
    print()
    login = "yes" if result["hub_login"] else "no; gated models and push need `hf auth login`"
    facts = {"system": result["system"], "free memory": readable(result["available_memory_bytes"]), "Hub login": login}
    table([*result["versions"].items(), *facts.items(), ("quantized cache", result["quantized_cache"])])
    for entry in result["problems"]:
        print(f"\nProblem: {entry['problem']}\nFix: {entry['fix']}")
    if not result["problems"]:
        print("\nNo problems found.")


def checks(outcomes: list[dict[str, Any]]) -> None:
    def row(found: dict[str, Any]) -> tuple[str, ...]:
        verdict = "passed" if found["passed"] else "FAILED" if found["is_fatal"] else "FAILED, and is not used"
        gap = found["error"] or ("not finite" if found["gap"] is None else f"{found['gap']:.1e}")
        return found["name"], verdict, gap, f"{found['tolerance']:.0e}"

    print()
    table(map(row, outcomes), ("Check", "Result", "Error", "Tolerance"))


def _warnings(result: dict[str, Any]) -> None:
    for warning in result["warnings"]:
        print(printable(f"Warning: {warning}"))


def _bars(rows: list[tuple[str, str, float]]) -> None:
    largest, width = max(size for _, _, size in rows) or 1, max(len(figure) for _, figure, _ in rows)
    table((name, figure.rjust(width), "█" * round(_BAR_WIDTH * size / largest)) for name, figure, size in rows)


def _coloured(example: dict[str, Any], tokenizer: Tokenizer, in_colour: bool) -> Text:
    text, start = Text(), 0
    for trained, run in groupby(example["trained"]):
        context, end = max(0, start - 4), start + len(list(run))  # A token's spacing may depend on those before.
        before, decoded = (tokenizer.decode(example["tokens"][context:stop]) for stop in (start, end))
        piece, start = _shortened(decoded[len(before) :]), end
        text.append(f"⟦{piece}⟧" if trained and not in_colour else piece, "green" if trained else None)
    return text


def _shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return printable(text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} […] {text[-half:]}")


def _remark(entry: dict[str, Any]) -> str:
    if "what" in entry:
        return f": {entry['what']}" + f" ({entry['rows']:,} rows in all)" * (entry["rows"] > 1)
    return f": {entry['reason']}" if "reason" in entry else ""


def _place(entry: dict[str, Any]) -> str:
    return f"{Path(entry['file']).name}, line {entry['line']}"
