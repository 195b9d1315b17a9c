"""What has been released: the stored fixtures and the public names."""

import inspect
from pathlib import Path

import typer

import macft
from macft.cli.app import app
from macft.inference.model import Model
from macft.planning.hardware import HARDWARE
from macft.recipe import KEYS
from macft.recipe_files import shipped_recipes

FIXTURES = Path(__file__).parent.parent / "fixtures"


def public_surface():
    functions = {
        f"macft.{name}": getattr(macft, name) for name in ("train", "plan", "load", "export", "sweep", "compare")
    }
    functions |= {f"Model.{name}": value for name, value in vars(Model).items() if not name.startswith("_")}
    commands = typer.main.get_command(app).commands
    return {
        "names": sorted(macft.__all__),
        "recipe keys": list(KEYS),
        "recipes": list(shipped_recipes()),
        "hardware": list(HARDWARE),
        **{
            name: [key for key in inspect.signature(value).parameters if key != "self"]
            for name, value in functions.items()
        },
        **{
            f"macft {name}": [flag for p in value.params for flag in p.opts if flag.startswith("--")]
            for name, value in commands.items()
        },
    }
