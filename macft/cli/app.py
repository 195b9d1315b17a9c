"""The `macft` application, and its list of commands."""

from typing import Annotated

import typer

from macft import __version__
from macft.cli import (
    audit_command,
    disk_commands,
    eval_commands,
    export_commands,
    generate_commands,
    info_commands,
    questions_command,
    train_commands,
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"macft {__version__}")
        raise typer.Exit


@app.callback()
def macft(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """LoRA fine-tuning on MLX and PyTorch, from one recipe.

    \b
    macft train quickstart
    macft generate runs/quickstart "How do I boil an egg?"
    macft train model=Qwen/Qwen2.5-0.5B data.train=reviews.csv
    """


app.command("train")(train_commands.train)
app.command("sweep")(train_commands.sweep)
app.command("plan")(train_commands.plan)
app.command("data")(train_commands.data)
app.command("questions")(questions_command.questions)
app.command("eval")(eval_commands.evaluate)
app.command("generate")(generate_commands.generate)
app.command("predict")(eval_commands.predict)
app.command("embed")(eval_commands.embed)
app.command("audit")(audit_command.audit)
app.command("compare")(eval_commands.compare)
app.command("serve")(generate_commands.serve)
app.command("export")(export_commands.export)
app.command("push")(export_commands.push)
app.command("runs")(disk_commands.runs)
app.command("clean")(disk_commands.clean)
app.command("doctor")(info_commands.doctor)
app.command("recipes")(info_commands.recipes)
app.command("schema")(info_commands.schema)
