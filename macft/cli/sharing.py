"""The commands that take a result elsewhere."""

from pathlib import Path
from typing import Annotated

import typer

from macft.cli.common import Base, Json, Overwrite, Settings, Source, outcome


def export(
    source: Source,
    to: Annotated[
        str, typer.Option(metavar="FORMAT", help="peft, mlx-adapter, gguf-adapter; or whole: hf, mlx, gguf.")
    ],
    out: Annotated[Path, typer.Option(metavar="PATH", help="A folder, or for gguf also a .gguf file.")],
    settings: Settings = None,
    quantize: Annotated[
        str | None, typer.Option(metavar="BITS", help="4 or 8. For gguf, 4 puts the adapter beside the base.")
    ] = None,
    dtype: Annotated[
        str, typer.Option(help="Of merged weights. auto is float32 below 500 million parameters.")
    ] = "auto",
    merge_into: Annotated[
        str, typer.Option(metavar="BASE", help="For a quantized run: dequantized or original.")
    ] = "auto",
    overwrite: Overwrite = False,
    base: Base = None,
    as_json: Json = False,
) -> None:
    """Convert an adapter or a model, then load it again and check it.

    \b
    macft export runs/quickstart --to gguf --quantize 8 --out quickstart-gguf
    macft export mlx-lm-adapters --to peft --out peft-adapter
    """
    with outcome(as_json) as result:
        from macft import api
        from macft.cli import printing
        from macft.recipe_files import parse_overrides, source_settings

        machine, _ = source_settings(parse_overrides(settings or []))
        chosen = machine.dtype if dtype == "auto" else dtype
        result |= api.export(
            source,
            to=to,
            out=out,
            quantize=quantize,
            dtype=chosen,
            merge_into=merge_into,
            base=base,
            overwrite=overwrite,
        )
        if not as_json:
            print(f"Wrote and checked {result['out']}")
            check = {
                name.replace("_", " "): value for name, value in result["check"].items() if value not in (None, [])
            }
            printing.table(
                (name, "; ".join(value) if isinstance(value, list) else value) for name, value in check.items()
            )


def push(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A run folder, or what export wrote.")],
    repo: Annotated[str, typer.Argument(metavar="REPO", help="owner/name on the Hugging Face Hub.")],
    public: Annotated[bool, typer.Option("--public", help="Let anyone see it.")] = False,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The base's Hub id, if it was a local folder.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Upload to the Hugging Face Hub with a model card, privately unless told otherwise.

    \b
    macft push runs/quickstart you/smollm2-quickstart
    """
    with outcome(as_json) as result:
        from macft.convert import push as hub

        result["url"] = hub.push(path, repo, public=public, base=base)
        print(f"Pushed to {result['url']}")
