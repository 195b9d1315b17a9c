"""The commands that run a model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from macft.cli.common import Base, Json, MaxTokens, Overwrite, Settings, Source, outcome, runner_for
from macft.errors import MacftError

if TYPE_CHECKING:
    from macft.inference.runner import Runner

DataFile = Annotated[
    str | None, typer.Option("--data", metavar="FILE", help="By default, the rows that the run held out.")
]
TextFile = Annotated[Path, typer.Argument(metavar="FILE", help="Any data file. In a .txt file, each line is a text.")]
ResultFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Write each row's result: .csv, .tsv or .jsonl.")]
Untuned = Annotated[bool, typer.Option("--untuned", help="Use the model as it was before tuning.")]


def evaluate(
    source: Source,
    settings: Settings = None,
    data: DataFile = None,
    score: Annotated[
        str | None,
        typer.Option(
            metavar="SCORER", help="Score generated answers: exact, contains, number, json, f1 or FILE.py:NAME."
        ),
    ] = None,
    untuned: Untuned = False,
    max_tokens: MaxTokens = 256,
    out: ResultFile = None,
    overwrite: Overwrite = False,
    base: Base = None,
    as_json: Json = False,
) -> None:
    """Score held-out data.

    \b
    macft eval runs/reviews --data test.csv
    macft eval runs/sql --score exact --out answers.csv
    """
    with outcome(as_json) as result:
        from macft.cli import printing
        from macft.inference import evaluation
        from macft.inference.result_files import result_file
        from macft.tasks.scorers import open_scorer

        runner = runner_for(source, base, settings, only_measures=True)
        output = result_file(out, overwrite, runner.inputs(data)) if out else None
        scorer = None if score is None else open_scorer(score)
        result |= evaluation.evaluate(runner, data, scorer, max_tokens, untuned, output)
        if not as_json:
            printing.scores(result, next(filter(result.__contains__, ("score", "reward")), runner.task.main_measure))
        if output:
            print(f"Wrote each row's result to {out}")


def predict(
    source: Source,
    file: TextFile,
    settings: Settings = None,
    out: ResultFile = None,
    overwrite: Overwrite = False,
    base: Base = None,
    as_json: Json = False,
) -> None:
    """Label each text of a file.

    \b
    macft predict runs/reviews new.csv --out labelled.csv
    """
    with outcome(as_json) as result:
        from macft.cli import printing
        from macft.inference.model import Model
        from macft.inference.result_files import result_file, write_predictions

        runner = runner_for(source, base, settings)
        output = result_file(out, overwrite, runner.inputs(file)) if out else None
        given = runner.texts(file)
        texts = given.texts
        result["predictions"] = predictions = Model(runner).predict(texts)
        if output:
            write_predictions(output, texts, predictions, given.others)
            print(f"Wrote {len(texts):,} predictions to {out}")
        elif not as_json:
            printing.table(((_verdict(found), " ".join(text.split())[:100]) for text, found in zip(texts, predictions)))


def embed(
    source: Source,
    file: TextFile,
    out: Annotated[Path, typer.Option(metavar="X.npy", help="Where to write the array of [texts, hidden size].")],
    settings: Settings = None,
    untuned: Untuned = False,
    overwrite: Overwrite = False,
    base: Base = None,
    as_json: Json = False,
) -> None:
    """Write contextual embeddings of words or texts.

    \b
    macft embed runs/quotes words.txt --out after.npy
    macft embed runs/quotes words.txt --out before.npy --untuned
    """
    with outcome(as_json) as result:
        import numpy as np

        from macft.inference.model import Model
        from macft.ownership.outputs import FileType, OutputFile

        runner = runner_for(source, base, settings)
        output = OutputFile(out, FileType("a NumPy array", (".npy",), b"\x93NUMPY"), overwrite, runner.inputs(file))
        output.check()
        vectors = Model(runner).embed(file, tuned=not untuned)
        with output.staged() as draft, draft.open("wb") as target:
            # np.save can lose the end of a file silently, on a full disk.
            np.lib.format.write_array_header_1_0(target, np.lib.format.header_data_from_array_1_0(vectors))
            target.write(vectors.data)
        result |= {"shape": list(vectors.shape), "out": str(out)}
        print(f"Wrote {len(vectors):,} embeddings of size {vectors.shape[1]:,} to {out}")


def compare(
    source: Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or an adapter.")],
    others: Annotated[list[str] | None, typer.Argument(metavar="[RUN]... [machine.key=value]...")] = None,
    data: DataFile = None,
    words: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="The words to follow. By default, common ones.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default, compare.png in the run folder.")
    ] = None,
    max_tokens: MaxTokens = 64,
    overwrite: Overwrite = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The page for several runs. By default, compare.html.")
    ] = None,
    base: Base = None,
    as_json: Json = False,
) -> None:
    """Set several runs side by side. Or one beside its base: scores, answers, and how far words' embeddings moved.

    \b
    macft compare runs/rank-4 runs/rank-16
    macft compare runs/quotes --words love,time,wisdom
    """
    with outcome(as_json) as result:
        from macft.cli import printing
        from macft.experiments.side_by_side import runs_among

        runs = [source, *(word for word in others or [] if "=" not in word or Path(word).is_dir())]
        settings = [word for word in others or [] if word not in runs]
        if len(runs := runs_among(runs)) > 1:
            if data or words or plot or base or settings:
                raise MacftError("Several runs are compared by what they stored. Give only the runs, and --out.")
            result |= _side_by_side(runs, out or Path("compare.html"), overwrite)
        elif out:
            raise MacftError("--out is the page for several runs. For one run's plot, use --plot.")
        else:
            named = [word.strip() for group in words or [] for word in group.split(",") if word.strip()]
            result |= _beside_its_base(
                runner_for(runs[0], base, settings, only_measures=True), data, named, plot, max_tokens, overwrite
            )
        if not as_json:
            (printing.runs if len(runs) > 1 else printing.comparison)(result)


def _side_by_side(paths: list[str], out: Path, overwrite: bool) -> dict[str, Any]:
    from macft.experiments.side_by_side import read_run, side_by_side
    from macft.report.runs_page import page_file, write_runs_page

    runs = [read_run(Path(path).expanduser()) for path in paths]
    output = page_file(out, overwrite, [run.path / "report.html" for run in runs])
    output.check()
    found = side_by_side(runs)
    write_runs_page(output, found, [run.lines for run in runs])
    return found | {"page": str(out)}


def _beside_its_base(
    runner: "Runner", data: str | None, words: list[str], plot: Path | None, max_tokens: int, overwrite: bool
) -> dict[str, Any]:
    from macft.inference.comparison import with_the_start
    from macft.ownership.records import PLOT
    from macft.report.charts import plot_file, save_drift_chart

    output = plot_file(plot or (runner.source.run or Path()) / PLOT, overwrite, runner.inputs(data))
    output.check()
    found = with_the_start(runner, data, words, max_tokens)
    if found["drift"]:
        found["plot"] = str(output.path)
        save_drift_chart(found["drift"], output)
    return found


def _verdict(prediction: dict[str, Any]) -> str:
    names = [prediction["label"]] if "label" in prediction else prediction["labels"]
    return ", ".join(f"{name} ({prediction['scores'][name]:.2f})" for name in names if name is not None) or "no label"
