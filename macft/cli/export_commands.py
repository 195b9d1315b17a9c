"""The commands that take a result elsewhere: `export` and `push`."""

from pathlib import Path
from typing import Annotated

import typer

from macft.cli.common import (
    BaseOption,
    JsonFlag,
    OverwriteFlag,
    SettingArguments,
    SourceArgument,
    command_result,
    parse_settings,
)
from macft.cli.process import skip_teardown


def export(
    source: SourceArgument,
    to: Annotated[
        str,
        typer.Option(
            metavar="FORMAT",
            help="For an adapter: peft, mlx-adapter or gguf-adapter. For a merged model: hf, mlx or gguf.",
        ),
    ],
    out: Annotated[
        Path,
        typer.Option(metavar="PATH", help="The folder to write. For gguf, it may also be a .gguf file."),
    ],
    settings: SettingArguments = None,
    quantize: Annotated[
        str | None,
        typer.Option(
            metavar="BITS",
            help="For mlx: 2, 3, 4, 5, 6 or 8 bits. For gguf: 4 or 8.",
        ),
    ] = None,
    dtype: Annotated[
        str,
        typer.Option(help="The dtype of merged weights. auto is float32 below 500 million parameters."),
    ] = "auto",
    merge_into: Annotated[
        str,
        typer.Option(metavar="BASE", help="For a quantized run, the weights to merge into: dequantized or original."),
    ] = "auto",
    data: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Rows to calibrate a quantized export on, where the source has none."),
    ] = None,
    min_kept: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="The share of the tuning that a quantized export must keep (0.8)."),
    ] = None,
    separate_adapter: Annotated[
        bool,
        typer.Option("--separate-adapter", help="For 4-bit gguf: the base and the adapter as two files."),
    ] = False,
    overwrite: OverwriteFlag = False,
    base: BaseOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Export an adapter or a merged model, then load it again to verify it.

    \b
    macft export runs/quickstart --to gguf --quantize 4 --out quickstart-gguf
    macft export mlx-lm-adapters --to peft --out peft-adapter
    """
    with command_result(as_json) as result:
        from macft import api
        from macft.cli.export_summary import print_export
        from macft.recipe_files import parse_overrides

        machine, _ = parse_settings(settings)
        skip_teardown()  # torch stays in reach, since it checks some formats on any backend.
        if dtype == "auto":
            dtype = machine.dtype
        exported = api.export(
            source,
            to=to,
            out=out,
            quantize=quantize,
            dtype=dtype,
            merge_into=merge_into,
            data=data,
            min_kept=min_kept,
            separate_adapter=separate_adapter,
            base=base,
            overwrite=overwrite,
            overrides=parse_overrides(settings or []),
        )
        result.update(exported)
        if not as_json:
            print_export(result)


def push(
    path: Annotated[
        Path,
        typer.Argument(metavar="PATH", help="A run folder, or the output of macft export."),
    ],
    repo: Annotated[
        str,
        typer.Argument(metavar="REPO", help="The repository on the Hugging Face Hub, as owner/name."),
    ],
    public: Annotated[
        bool,
        typer.Option("--public", help="Make the repository public."),
    ] = False,
    base: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="The base model's Hub id, if it was trained from a local folder."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Upload to the Hugging Face Hub with a model card. The repository is private by default.

    \b
    macft push runs/quickstart you/smollm2-quickstart
    """
    with command_result(as_json) as result:
        from macft.convert.hub.push import push as push_to_hub

        result["url"] = push_to_hub(path, repo, public=public, base=base)
        print(f"Pushed to {result['url']}")
