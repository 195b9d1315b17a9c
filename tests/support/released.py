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
    """Returns the released names: recipe keys, each function's parameters and each command's options."""
    surface = {
        "names": sorted(macft.__all__),
        "recipe keys": list(KEYS),
        "recipes": list(shipped_recipes()),
        "hardware": list(HARDWARE),
    }
    for name in ("train", "plan", "load", "export", "sweep", "compare", "questions"):
        surface[f"macft.{name}"] = _parameters(getattr(macft, name))
    for name, method in vars(Model).items():
        if not name.startswith("_"):
            surface[f"Model.{name}"] = _parameters(method)
    for name, command in typer.main.get_command(app).commands.items():
        flags = [flag for parameter in command.params for flag in parameter.opts]
        surface[f"macft {name}"] = [flag for flag in flags if flag.startswith("--")]
    return surface


def _parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]
