"""The list of commands."""

from typing import Annotated

import typer

from macft import __version__
from macft.cli import finding, generating, sharing, training, using

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"macft {__version__}")
        raise typer.Exit


@app.callback()
def macft(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """LoRA fine-tuning on MLX and PyTorch, from one recipe.

    \b
    macft train quickstart
    macft generate runs/quickstart "How do I boil an egg?"
    macft train model=Qwen/Qwen2.5-0.5B data.train=reviews.csv
    """


for command in (training.train, training.sweep, training.plan, training.data):
    app.command()(command)
app.command("eval")(using.evaluate)
for other in (
    generating.generate,
    using.predict,
    using.embed,
    using.compare,
    generating.serve,
    sharing.export,
    sharing.push,
):
    app.command()(other)
for helper in (finding.doctor, finding.recipes, finding.schema):
    app.command()(helper)
