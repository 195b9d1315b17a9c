"""Prints each command's result for people to read. Colour is used only in a terminal."""

import math
import os
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from macft.cli.printing_images import describe_images, with_image_names
from macft.cli.tagged_text import entities_in_brief, with_tags_marked
from macft.errors import counted
from macft.files import readable
from macft.json_types import JsonObject
from macft.models.tokenization.tokenizer import Tokenizer
from macft.notices import printable
from macft.ownership.records import MODEL, result_folder
from macft.planning.duration import format_duration
from macft.report.confidence_tables import confused_pairs_table, coverage_summary, coverage_table
from macft.report.metric_tables import (
    RunComparison,
    before_and_after_table,
    paired_tests_table,
    ranking_basis,
    runs_table,
    with_interval,
)
from macft.report.source_tables import by_source_table, shares_table
from macft.runs.layout import REPORT

if TYPE_CHECKING:
    from macft.data.reading.text_pairs import TextInput
    from macft.report.doctor import Diagnosis
    from macft.report.summaries import DataSummary, ShownExample, TeacherSummary

_WIDTH_OUTSIDE_A_TERMINAL = 160
_BAR_WIDTH = 30
_MAX_ROWS_LISTED = 10
_MAX_WORDS_LISTED = 20
_MAX_LABELS_LISTED = 100
_MAX_LABELS_IN_MATRIX = 12
_MAX_LABELS_IN_TABLE = 30
_WEAKEST_LABELS_LISTED = 15
# The most characters that are shown of each kind of text.
_MAX_EXAMPLE_LENGTH = 1200
_MAX_PROMPT_LENGTH = 400
_MAX_LABEL_LENGTH = 200
_MAX_PREDICTED_TEXT_LENGTH = 100
# A token's spacing may depend on the tokens before it, so a few of those are decoded with it.
_DECODING_CONTEXT_TOKENS = 4


# Tables and bar charts.


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """Prints aligned columns with no borders. Floats get four significant digits."""
    columns = [Column(Text(printable(title))) for title in header]
    table = Table(*columns, box=None, show_header=bool(header), pad_edge=False)
    for row in rows:
        table.add_row(*map(_cell, row))
    for column in table.columns:
        column.overflow = "fold"

    console = Console()
    if not console.is_terminal:
        console = Console(width=_WIDTH_OUTSIDE_A_TERMINAL)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _cell(value: object) -> Text:
    if isinstance(value, float):
        return Text(f"{value:.4g}")
    return Text(printable(str(value)))


class _Bar(NamedTuple):
    label: str
    value_text: str
    value: float


def _print_bars(bars: list[_Bar]) -> None:
    largest = max(bar.value for bar in bars) or 1
    text_width = max(len(bar.value_text) for bar in bars)
    rows = []
    for bar in bars:
        length = round(_BAR_WIDTH * bar.value / largest)
        rows.append((bar.label, bar.value_text.rjust(text_width), "█" * length))
    print_table(rows)


def _print_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        print(printable(f"Warning: {warning}"))


# train, sweep and plan.


def print_finished_run(result: JsonObject) -> None:
    """Prints what `macft.train` returned: the verdict, the metrics, the files, and what to try next."""
    path = Path(result["output"])
    shown_path = os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
    shown_path = shlex.quote(shown_path)

    if result["verdict"]:
        print(result["verdict"])
    metrics = ", ".join(f"{name} {value:.4g}" for name, value in result["metrics"].items())
    print(f"Done after {result['steps']:,} steps: {metrics}")
    if result["measures"]:
        table = before_and_after_table(result["measures"])
        print_table(table.rows, table.header)
    by_source = by_source_table(result.get("sources", []))
    if by_source.rows:
        print()
        print_table(by_source.rows, by_source.header)
    _print_warnings(result["warnings"])

    if result_folder(path).name == MODEL:
        print(f"Model:   {shown_path}/model")
    else:
        print(f"Adapter: {shown_path}/adapter")
    if (path / REPORT).is_file():
        print(f"Report:  {shown_path}/{REPORT}")
    if "url" in result:
        print(f"Pushed:  {result['url']}")
    if result["next"]:
        print("Next:")
        for command in result["next"]:
            print(f"  macft {command.replace('RUN', shown_path, 1)}")


def print_run_comparison(comparison: RunComparison) -> None:
    """Prints a row for each run, and which is the best."""
    table = runs_table(comparison)
    print_table(table.rows, table.header)
    _print_warnings(comparison["warnings"])
    if comparison["best"]:
        print(printable(f"Best by {ranking_basis(comparison)}: {comparison['best']}"))
    tests = paired_tests_table(comparison)
    if tests.rows:
        print_table(tests.rows, tests.header)
    print(printable(f"Report: {comparison['page']}"))


def print_plan(plan: JsonObject) -> None:
    """Prints what `macft.plan` returned: where the memory goes, the chosen settings, the disk space and the time."""
    weights = "unquantized" if plan["quantize"] == "none" else f"{plan['quantize']}-bit"
    print(f"{plan['backend']} on {plan['device']}, in {plan['dtype']}, with {weights} weights")
    if plan["support"] == "verified":
        print("The model's family is verified.\n")
    else:
        print("The model's family is not verified, and is checked on loading.\n")

    sizes = {**plan["memory"], "peak": sum(plan["memory"].values())}
    if "teacher" in plan:
        sizes["teacher's peak"] = plan["teacher"]["peak_bytes"]
    if "replay" in plan:
        sizes["replay's peak"] = plan["replay"]["peak_bytes"]
    sizes["budget"] = plan["budget_bytes"]
    _print_bars([_Bar(name.replace("_", " "), readable(size).rjust(10), size) for name, size in sizes.items()])
    settings = [f"machine.{key}={str(value).lower()}" for key, value in plan["machine"].items()]
    print("\n" + " ".join(settings))
    print(
        f"The longest example has {plan['longest_example']:,} tokens, "
        f"and up to {plan['longest_that_fits']:,} would fit."
    )
    if "teacher" in plan:
        _print_teacher_plan(plan["teacher"])
    if "replay" in plan:
        print(
            f"For train.replay, the untuned model first answers {counted(plan['replay']['answers'], 'general prompt')}."
        )
    if not plan["fits"]:
        return

    needs = f"{readable(plan['disk_bytes'])} of disk"
    if plan["seconds"]:
        basis = "measured here" if plan["rates"] == "measured" else "estimated from the hardware's specifications"
        needs += f", and about {format_duration(plan['seconds'])} ({basis})"
    subject = "In all, the run" if "teacher" in plan or "replay" in plan else "It"
    print(f"{subject} needs {needs}.")
    streamed_layers = plan["machine"]["stream"]
    if streamed_layers:
        print(f"It fits, with {streamed_layers} of its {plan['blocks']} layers streamed from disk.")
    else:
        print("It fits.")


def _print_teacher_plan(teacher: "TeacherSummary") -> None:
    streaming = ""
    if teacher["stream"]:
        streaming = f", with {teacher['stream']} of its {teacher['blocks']} layers streamed from disk"
    print(f"The teacher runs first and alone{streaming}.")
    work = f"reads {teacher['tokens']:,} tokens"
    if teacher["answers"]:
        work = f"writes {counted(teacher['answers'], 'answer')} and reads up to {teacher['tokens']:,} tokens"
    if teacher["seconds"]:
        work += f", in about {format_duration(teacher['seconds'])}"
    print(f"It {work}. Its logits take {readable(teacher['logits_bytes'])} of disk.")


# data.


def print_data_summary(summary: "DataSummary", tokenizer: Tokenizer) -> None:
    """Prints the first examples, the lengths, the labels, and the rows that need the user's attention."""
    console = Console(soft_wrap=True)
    for example in summary["examples"]:
        _print_example(example, tokenizer, console)
    if "trained_tokens" in summary:
        marking = "green" if console.is_terminal else "between ⟦ and ⟧"
        print(f"\nTokens in the loss are {marking}: {summary['trained_tokens']:,} of {summary['tokens']:,}.")

    if "sources" in summary:
        print("\nSources, with their examples and tokens in an epoch")
        shares = shares_table(summary["sources"])
        print_table(shares.rows, shares.header)
        if any(source["share"] is None for source in summary["sources"]):
            print("The shares leave out the sources whose answers are written when the run starts.")

    print(f"\nExamples by length in tokens (the limit is {summary['max_length']:,})")
    bars = []
    for length_bin in summary["lengths"]:
        count = length_bin["examples"]
        bars.append(_Bar(f"{length_bin['from']:,}–{length_bin['to']:,}", f"{count:,}", count))
    _print_bars(bars)
    if "images" in summary:
        print(f"\n{describe_images(summary['images'])}")
    if "label_counts" in summary:
        _print_label_counts(summary["label_counts"])
    shared = summary["prefix_groups"]
    if shared:
        print(
            f"\n{shared['examples']:,} examples share a long prefix, in {counted(shared['groups'], 'group')}. "
            f"Putting them into steps together saves about {shared['saved_share']:.0%} "
            "of the tokens."
        )

    print()
    _print_row_list("Not used", summary["unused"])
    _print_row_list("Skipped", summary["skipped"])
    _print_row_list("Duplicate rows", summary["duplicates"])
    _print_row_list("In both train and validation", summary["in_train_and_valid"])


def _print_example(example: "ShownExample", tokenizer: Tokenizer, console: Console) -> None:
    facts = [example["split"], f"{len(example['tokens'])} tokens"]
    if "note" in example:
        facts.append(example["note"])
    heading = f"── {_place(example['file'], example['line'])} ({', '.join(facts)})"
    console.print(Text(printable(heading), "dim"))

    if "labels" in example and "trained" in example:
        console.print(with_tags_marked(example, tokenizer))
    elif "labels" in example:
        text = _shortened(with_image_names(tokenizer.decode(example["tokens"]), example, tokenizer))
        labels = printable(", ".join(example["labels"]) or "no label")
        console.print(Text.assemble(text, " → ", (labels, "green")))
        for tokens in example.get("negatives", ()):
            console.print(Text.assemble(_shortened(tokenizer.decode(tokens)), " → ", ("negative", "green")))
    else:
        console.print(_with_loss_mask_marked(example, tokenizer, console.is_terminal))
    if "rejected" in example:
        console.print(Text("rejected:", "dim"))
        console.print(_with_loss_mask_marked(example["rejected"], tokenizer, console.is_terminal))


def _with_loss_mask_marked(sequence: "ShownExample", tokenizer: Tokenizer, in_colour: bool) -> Text:
    """Decodes a sequence, with the tokens that are in the loss in green or between brackets."""
    tokens = sequence["tokens"]
    text = Text()
    start = 0
    for is_in_loss, stretch in groupby(sequence["trained"]):
        end = start + len(list(stretch))
        context_start = max(0, start - _DECODING_CONTEXT_TOKENS)
        context = tokenizer.decode(tokens[context_start:start])
        context_and_piece = tokenizer.decode(tokens[context_start:end])
        piece = _shortened(with_image_names(context_and_piece[len(context) :], sequence, tokenizer, start))
        if not is_in_loss:
            text.append(piece)
        elif in_colour:
            text.append(piece, "green")
        else:
            text.append(f"⟦{piece}⟧", "green")
        start = end
    return text


def _shortened(text: str) -> str:
    """Leaves out the middle of a long text."""
    if len(text) > _MAX_EXAMPLE_LENGTH:
        half = _MAX_EXAMPLE_LENGTH // 2
        text = f"{text[:half]} […] {text[-half:]}"
    return printable(text)


def _print_label_counts(count_by_label: dict[str, int]) -> None:
    print("\nTraining rows by label")
    shown = list(count_by_label.items())
    hidden_count = len(shown) - _MAX_LABELS_LISTED
    if hidden_count > 0:
        shown = Counter(count_by_label).most_common(_MAX_LABELS_LISTED)
    _print_bars([_Bar(label[:_MAX_LABEL_LENGTH], f"{count:,}", count) for label, count in shown])
    if hidden_count > 0:
        print(f"… and {hidden_count:,} rarer ones. --json lists them all")


def _print_row_list(title: str, entries: list[JsonObject]) -> None:
    """Prints how many rows there are, and where the first few are, with any remark on each."""
    print(f"{title}: {len(entries):,}")
    for entry in entries[:_MAX_ROWS_LISTED]:
        line = _place(entry["file"], entry["line"])
        if "what" in entry:
            line += f": {entry['what']}"
            if entry["rows"] > 1:
                line += f" ({entry['rows']:,} rows in all)"
        elif "reason" in entry:
            line += f": {entry['reason']}"
        print(printable(f"  {line}"))
    if len(entries) > _MAX_ROWS_LISTED:
        print("  … --json lists them all")


def _place(file: str, line: int) -> str:
    return f"{Path(file).name}, line {line}"


# eval, predict and compare.


def print_evaluation(result: JsonObject, task_metric: str) -> None:
    """Prints the result of `eval`. The interval is for a scorer's metric if there is one, or else `task_metric`."""
    if "score" in result:
        main_metric = "score"
    elif "reward" in result:
        main_metric = "reward"
    else:
        main_metric = task_metric

    rows = []
    for name, value in result.items():
        if isinstance(value, float) and name != main_metric:
            rows.append((name, f"{value:.4g}"))
    main_value = with_interval(result[main_metric], result["interval"])
    rows.append((main_metric, f"{main_value}: the 95% interval, on {result['rows']:,} rows"))
    base = result.get("untuned")
    if base:
        rows.append((f"base model {main_metric}", with_interval(base[main_metric], base["interval"])))
    print_table(rows)

    if base and base["change"] == "within noise":
        print("The change is within noise.")
    elif base:
        print(f"The tuned model scores {base['change']} than the base.")
    for table in ("per_label", "per_target"):
        if table in result:
            print()
            _print_per_label_metrics(result[table])
    if "confusion" in result and len(result["labels"]) <= _MAX_LABELS_IN_MATRIX:
        print("\nConfusion matrix (rows are true labels, columns are predictions)")
        matrix_rows = [[label, *counts] for label, counts in zip(result["labels"], result["confusion"])]
        print_table(matrix_rows, ["", *result["labels"]])
    elif result.get("confused_pairs"):
        print("\nMost confused labels")
        pairs = confused_pairs_table(result["confused_pairs"])
        print_table(pairs.rows, pairs.header)
    if "coverage" in result:
        print(f"\n{coverage_summary(result['coverage'])}")
        coverage = coverage_table(result["coverage"])
        print_table(coverage.rows, coverage.header)


def _print_per_label_metrics(entries: list[JsonObject]) -> None:
    if len(entries) > _MAX_LABELS_IN_TABLE:
        print(f"The {_WEAKEST_LABELS_LISTED} weakest of {len(entries):,} labels. --json lists them all")
        # A label that no row has gets no F1, and comes last.
        weakest_first = sorted(entries, key=lambda entry: math.inf if entry["f1"] is None else entry["f1"])
        entries = weakest_first[:_WEAKEST_LABELS_LISTED]
    rows = []
    for entry in entries:
        rows.append(["–" if value is None else value for value in entry.values()])
    print_table(rows, list(entries[0]))


def print_predictions(texts: Sequence["TextInput"], predictions: Sequence[JsonObject]) -> None:
    """Prints each text's numbers, or its labels with their probabilities, beside the start of the text."""
    rows = []
    for text, prediction in zip(texts, predictions):
        parts = text if isinstance(text, tuple) else [str(text)]
        starts = [" ".join(part.split())[: _MAX_PREDICTED_TEXT_LENGTH // len(parts)] for part in parts]
        rows.append((_prediction_in_brief(prediction), " | ".join(starts)))
    print_table(rows)


def _prediction_in_brief(prediction: JsonObject) -> str:
    if "entities" in prediction:
        return entities_in_brief(prediction["entities"])
    if "value" in prediction:
        return "no value" if prediction["value"] is None else f"{prediction['value']:.6g}"
    if "values" in prediction:
        values = [f"{name} {value:.6g}" for name, value in prediction["values"].items() if value is not None]
        return ", ".join(values) or "no value"
    if prediction.get("abstained") and prediction["confidence"] is not None:
        return f"unsure ({prediction['confidence']:.2f})"
    labels = [prediction["label"]] if "label" in prediction else prediction["labels"]
    scored_labels = [f"{label} ({prediction['scores'][label]:.2f})" for label in labels if label is not None]
    return ", ".join(scored_labels) or "no label"


def print_base_comparison(result: JsonObject) -> None:
    """Prints the result of `compare` for one run: metrics, answers, and how far words' embeddings moved."""
    metric_rows = []
    for name, tuned_value in result["tuned"].items():
        if isinstance(tuned_value, float):
            metric_rows.append((name, result["base"][name], tuned_value))
    if metric_rows:
        print_table(metric_rows, ("", "base", "tuned"))

    for answer in result["answers"]:
        end_of_prompt = answer["prompt"][-_MAX_PROMPT_LENGTH:].strip()
        print(f"\n── {printable(end_of_prompt)}")
        print_table([(answer["base"], answer["tuned"])], ("base", "tuned"))

    if result["drift"]:
        print("\nWords whose contextual embeddings moved most (cosine distance)")
        entries = result["drift"][:_MAX_WORDS_LISTED]
        _print_bars([_Bar(entry["word"], f"{entry['distance']:.4f}", entry["distance"]) for entry in entries])
        print(f"Plot: {result['plot']}")


# doctor.


def print_diagnosis(diagnosis: "Diagnosis") -> None:
    """Prints the device that would be used, the installed versions, and each problem with its fix."""
    budget_bytes = diagnosis["budget_bytes"]
    if budget_bytes is not None:
        device = f"{diagnosis['backend']} on {diagnosis['device']}"
        print(f"macft would use {device}, in {diagnosis['dtype']}, within {readable(budget_bytes)}.")
    print("It uses the first of these that is available:\n")
    print_table(diagnosis["considered"].items())
    print()
    facts = {
        **diagnosis["versions"],
        **diagnosis["kernel_packages"],
        "system": diagnosis["system"],
        "free memory": readable(diagnosis["available_memory_bytes"]),
        "Hub login": "yes" if diagnosis["hub_login"] else "no; gated models and push need `hf auth login`",
        "quantized cache": diagnosis["quantized_cache"],
    }
    print_table(facts.items())
    for entry in diagnosis["problems"]:
        print(f"\nProblem: {entry['problem']}\nFix: {entry['fix']}")
    if not diagnosis["problems"]:
        print("\nNo problems found.")


def print_self_checks(outcomes: list[JsonObject]) -> None:
    """Prints how far each fast path was from its reference implementation."""
    rows = []
    for outcome in outcomes:
        if outcome["passed"]:
            status = "passed"
        elif outcome["is_fatal"]:
            status = "FAILED"
        else:
            status = "FAILED, and is not used"

        if outcome["error"]:
            error = outcome["error"]
        elif outcome["gap"] is None:
            error = "not finite"
        else:
            error = f"{outcome['gap']:.1e}"
        rows.append((outcome["name"], status, error, f"{outcome['tolerance']:.0e}"))
    print()
    print_table(rows, ("Check", "Result", "Error", "Tolerance"))
