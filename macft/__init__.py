"""LoRA fine-tuning on MLX and PyTorch, from one recipe. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from macft.api import compare, export, load, plan, sweep, train
    from macft.errors import MacftError
    from macft.recipe import Recipe

__version__ = "0.1.0"
__all__ = ["MacftError", "Recipe", "compare", "export", "load", "plan", "sweep", "train"]

_HOMES = {"MacftError": "errors", "Recipe": "recipe"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `macft --help` starts at once.
    if name not in __all__:
        raise AttributeError(f"module 'macft' has no attribute {name!r}")
    return getattr(import_module(f"macft.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
