"""The commands that run a model over data: `eval`, `predict`, `embed` and `compare`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from macft.cli.common import (
    BaseOption,
    JsonFlag,
    MaxTokensOption,
    OverwriteFlag,
    SchemaOption,
    SettingArguments,
    SourceArgument,
    command_result,
    open_session,
    parse_settings,
)
from macft.cli.process import take_shortcuts
from macft.errors import MacftError

if TYPE_CHECKING:
    from macft.experiments.side_by_side import StoredRun
    from macft.inference.evaluation.compare import Comparison
    from macft.inference.session import InferenceSession
    from macft.report.metric_tables import RunComparison

_CompareRuns = Callable[[Sequence["StoredRun"]], "RunComparison"]

DataOption = Annotated[
    str | None,
    typer.Option("--data", metavar="FILE", help="The data to evaluate on. By default, the run's validation rows."),
]
TextFileArgument = Annotated[
    Path,
    typer.Argument(metavar="FILE", help="Any data file. In a .txt file, each line is a text."),
]
ResultFileOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write each row's result to a .csv, .tsv or .jsonl file."),
]
ScoreOption = Annotated[
    str | None,
    typer.Option(
        metavar="SCORER",
        help="Generate answers, and score them with exact, contains, number, json, f1 or FILE.py:NAME.",
    ),
]
UntunedFlag = Annotated[
    bool,
    typer.Option("--untuned", help="Use the model as it was before fine-tuning."),
]


def evaluate(
    source: SourceArgument,
    settings: SettingArguments = None,
    data: DataOption = None,
    score: ScoreOption = None,
    schema: SchemaOption = None,
    untuned: UntunedFlag = False,
    max_tokens: MaxTokensOption = 256,
    out: ResultFileOption = None,
    overwrite: OverwriteFlag = False,
    base: BaseOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate a model on held-out data.

    \b
    macft eval runs/reviews --data test.csv
    macft eval runs/sql --score exact --out answers.csv
    """
    with command_result(as_json) as result:
        from macft.cli import printing
        from macft.inference.data_files.results import result_file
        from macft.inference.evaluation.evaluate import evaluate as run_evaluation
        from macft.inference.structured.schemas import read_schema
        from macft.tasks.scoring.scorers import open_scorer

        schema_text = read_schema(schema)
        session = open_session(source, base, settings, only_measures=True, score=score)
        output = None
        if out:
            output = result_file(out, overwrite, session.data.input_files(data))
        scorer = None
        if score is not None:
            scorer = open_scorer(score)
        result.update(run_evaluation(session, data, scorer, max_tokens, untuned, output, schema_text).as_json())
        if not as_json:
            printing.print_evaluation(result, session.task.main_metric)
        if output:
            print(f"Wrote each row's result to {out}")


def predict(
    source: SourceArgument,
    file: TextFileArgument,
    settings: SettingArguments = None,
    min_confidence: Annotated[
        float | None,
        typer.Option(metavar="P", help="Give no label where the confidence is below this probability."),
    ] = None,
    out: ResultFileOption = None,
    overwrite: OverwriteFlag = False,
    base: BaseOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Predict the labels or the scores of each text, or pair of texts, in a file.

    \b
    macft predict runs/reviews new.csv --out labelled.csv
    macft predict runs/reviews new.csv --min-confidence 0.9
    """
    with command_result(as_json) as result:
        from macft.cli import printing
        from macft.inference.data_files.results import result_file, write_predictions
        from macft.inference.model import Model

        session = open_session(source, base, settings)
        output = None
        if out:
            output = result_file(out, overwrite, session.data.input_files(file))
        inputs = session.data.read_texts(file, may_be_pairs=True)
        predictions = Model(session).predict(inputs.items, min_confidence=min_confidence)
        result["predictions"] = predictions
        if output:
            write_predictions(output, inputs.items, predictions, inputs.other_cells)
            print(f"Wrote {len(inputs.texts):,} predictions to {out}")
        elif not as_json:
            printing.print_predictions(inputs.items, result["predictions"])
        abstained_count = sum(prediction.get("abstained", False) for prediction in predictions)
        if abstained_count:
            print(
                f"Below a confidence of {min_confidence:g}, with no label: {abstained_count:,} of {len(predictions):,}"
            )


def embed(
    source: SourceArgument,
    file: TextFileArgument,
    out: Annotated[
        Path,
        typer.Option(metavar="X.npy", help="The NumPy file to write, of shape (texts, dimensions)."),
    ],
    settings: SettingArguments = None,
    prompt_name: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="An embedding model's prompt for these texts, such as query or document."),
    ] = None,
    untuned: UntunedFlag = False,
    overwrite: OverwriteFlag = False,
    base: BaseOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the embeddings of texts or words.

    \b
    macft embed runs/search passages.txt --out passages.npy --prompt-name document
    macft embed runs/quotes words.txt --out after.npy
    macft embed runs/quotes words.txt --out before.npy --untuned
    """
    with command_result(as_json) as result:
        from numpy.lib import format as npy_format

        from macft.inference.model import Model
        from macft.ownership.outputs import FileType, OutputFile

        session = open_session(source, base, settings)
        npy = FileType("a NumPy array", (".npy",), b"\x93NUMPY")
        output = OutputFile(out, npy, overwrite, session.data.input_files(file))
        output.check()
        embeddings = Model(session).embed(file, tuned=not untuned, prompt_name=prompt_name)
        with output.staged() as draft, draft.open("wb") as npy_file:
            # np.save can lose the end of a file silently, on a full disk.
            npy_format.write_array_header_1_0(npy_file, npy_format.header_data_from_array_1_0(embeddings))
            npy_file.write(embeddings.data)
        count, dimensions = embeddings.shape
        result["shape"] = [count, dimensions]
        result["out"] = str(out)
        print(f"Wrote {count:,} embeddings of size {dimensions:,} to {out}")


def compare(
    source: Annotated[
        str,
        typer.Argument(metavar="RUN", help="A run folder, a sweep's folder, or an adapter."),
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN]... [machine.key=value]...", help="More runs, or hardware settings."),
    ] = None,
    data: DataOption = None,
    score: ScoreOption = None,
    words: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="The words whose embeddings to compare. By default, frequent ones."),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The plot for one run. By default, compare.png in the run folder."),
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="The most tokens in an answer: 64 to show, and 256 to score."),
    ] = None,
    overwrite: OverwriteFlag = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The HTML report for several runs. By default, compare.html."),
    ] = None,
    base: BaseOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare several runs, or one run with its base model: metrics, answers and word embeddings.

    \b
    macft compare runs/rank-4 runs/rank-16
    macft compare runs/march runs/april --data test.csv
    macft compare runs/quotes --words love,time,wisdom
    """
    with command_result(as_json) as result:
        from macft.cli import printing
        from macft.experiments.side_by_side import (
            COMPARISON_PAGE,
            SCORED_MAX_TOKENS,
            SHOWN_MAX_TOKENS,
            runs_among,
            side_by_side,
        )

        paths = [source]
        settings = []
        for argument in arguments or []:
            # A folder's name may have "=" in it too.
            if "=" not in argument or Path(argument).is_dir():
                paths.append(argument)
            else:
                settings.append(argument)
        runs = runs_among(paths)

        if len(runs) > 1:
            if words or plot:
                raise MacftError("--words and --plot are for one run. Several runs take --data and --out.")
            if data is None and (score or base or settings):
                raise MacftError("Without --data, several runs are compared by what they stored. Give only the runs.")
            compare_runs: _CompareRuns = side_by_side
            if data is not None:
                compare_runs = _scoring_on(data, score, max_tokens or SCORED_MAX_TOKENS, settings, base)
            comparison = _compare_runs(runs, compare_runs, out or Path(COMPARISON_PAGE), overwrite)
            result.update(comparison)
            if not as_json:
                printing.print_run_comparison(comparison)
        else:
            if out:
                raise MacftError("--out is the page for several runs. For one run's plot, use --plot.")
            if score:
                raise MacftError("For one run, `macft eval --score` compares its answers with its base model's.")
            max_tokens = max_tokens or SHOWN_MAX_TOKENS
            session = open_session(runs[0], base, settings, only_measures=True)
            result.update(_compare_with_base(session, data, _split_words(words), plot, max_tokens, overwrite))
            if not as_json:
                printing.print_base_comparison(result)


def _split_words(comma_separated_lists: list[str] | None) -> list[str]:
    text = ",".join(comma_separated_lists or [])
    words = [word.strip() for word in text.split(",")]
    return [word for word in words if word]


def _scoring_on(data: str, score: str | None, max_tokens: int, settings: list[str], base: str | None) -> _CompareRuns:
    """Returns a function that compares runs by scoring each on the data."""
    from macft.experiments.on_same_data import compare_on_data
    from macft.tasks.scoring.scorers import open_scorer

    machine, data_settings = parse_settings(settings)
    take_shortcuts(machine, [score])
    scorer = None if score is None else open_scorer(score)
    return lambda runs: compare_on_data(runs, data, scorer, max_tokens, machine, data_settings, base)


def _compare_runs(paths: list[str], compare_runs: _CompareRuns, out: Path, overwrite: bool) -> "RunComparison":
    """Compares the runs, and writes the HTML page."""
    from macft.experiments.side_by_side import read_run
    from macft.report.runs_page import page_file, write_runs_page
    from macft.runs.layout import REPORT

    runs = [read_run(Path(path).expanduser()) for path in paths]
    output = page_file(out, overwrite, [run.path / REPORT for run in runs])
    output.check()
    comparison = compare_runs(runs)
    write_runs_page(output, comparison, [run.lines for run in runs])
    comparison["page"] = str(out)
    return comparison


def _compare_with_base(
    session: "InferenceSession", data: str | None, words: list[str], plot: Path | None, max_tokens: int, overwrite: bool
) -> "Comparison":
    """Runs the model before fine-tuning and after, and plots how far the words' embeddings moved."""
    from macft.inference.evaluation.compare import compare_with_untuned
    from macft.ownership.records import PLOT
    from macft.report.charts import plot_file, save_drift_chart

    if plot is None:
        folder = session.source.run or Path()
        plot = folder / PLOT
    output = plot_file(plot, overwrite, session.data.input_files(data))
    output.check()
    comparison = compare_with_untuned(session, data, words, max_tokens)
    if comparison["drift"]:
        comparison["plot"] = str(output.path)
        save_drift_chart(comparison["drift"], output)
    return comparison
