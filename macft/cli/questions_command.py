"""The command `questions`, and how it prints its result."""

from pathlib import Path
from typing import Annotated

import typer

from macft.cli.common import BaseOption, JsonFlag, OverwriteFlag, command_result, open_session, split_off_settings
from macft.errors import counted
from macft.inference.questions.settings import MIN_PASSAGE_TOKENS, QuestionSettings
from macft.json_types import JsonObject


def questions(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="DOCUMENTS... [machine.key=value]...",
            help="A folder of Markdown, text, HTML, PDF or Word files, or such files, and hardware settings.",
        ),
    ],
    model: Annotated[
        str,
        typer.Option("--model", metavar="MODEL", help="The model, run or adapter that writes the questions."),
    ],
    out: Annotated[
        Path,
        typer.Option(metavar="FILE", help="The .jsonl file to write. If it is unfinished, the command resumes."),
    ],
    per_passage: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="The questions to write for a passage. By default, two for a sentence."),
    ] = None,
    passage_tokens: Annotated[
        int,
        typer.Option(min=MIN_PASSAGE_TOKENS, metavar="N", help="The most tokens in a passage."),
    ] = QuestionSettings.passage_tokens,
    instructions: Annotated[
        str,
        typer.Option(metavar="TEXT", help="More instructions for the model, such as who is asking."),
    ] = "",
    max_tokens: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="The most tokens in a reply: 128, or 2048 for a model that reasons."),
    ] = None,
    temperature: Annotated[
        float,
        typer.Option(min=0, help="The sampling temperature."),
    ] = QuestionSettings.temperature,
    seed: Annotated[
        int,
        typer.Option(min=0, help="The random seed. Another gives other questions."),
    ] = QuestionSettings.seed,
    overwrite: OverwriteFlag = False,
    base: BaseOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Have a model write questions and answers about documents, as chats to train on.

    \b
    macft questions handbook --model Qwen/Qwen3-4B --out questions.jsonl
    """
    with command_result(as_json) as result:
        from macft.inference.questions.writing import write_questions

        documents, machine_settings = split_off_settings(arguments)
        settings = QuestionSettings(per_passage, passage_tokens, max_tokens, temperature, seed, instructions)
        session = open_session(model, base, machine_settings)
        result.update(write_questions(session, documents, out.expanduser(), settings, overwrite=overwrite))
        _print_summary(result, out)


def _print_summary(result: JsonObject, out: Path) -> None:
    from macft.cli.printing import print_table
    from macft.inference.questions.checks import EXPLANATIONS

    passages = f"{counted(result['passages'], 'passage')} of {counted(result['documents'], 'document')}"
    print(f"{out} has {counted(result['rows'], 'question')} about {passages}.")
    counts = result["dropped_by_reason"]
    reasons = sorted(filter(counts.get, counts), key=counts.get, reverse=True)
    if reasons:
        print_table([(f"{counts[reason]:,}", EXPLANATIONS[reason]) for reason in reasons], ("Dropped", "Because"))
