"""LoRA fine-tuning on MLX and PyTorch, from one recipe. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from macft.api import compare, export, load, plan, questions, sweep, train
    from macft.errors import MacftError
    from macft.recipe import Recipe

__version__ = "0.1.0"
__all__ = ["MacftError", "Recipe", "compare", "export", "load", "plan", "questions", "sweep", "train"]

# Every other public name is in `macft.api`.
_DEFINING_MODULES = {"MacftError": "macft.errors", "Recipe": "macft.recipe"}


def __getattr__(name: str) -> Any:
    """Imports a public name on its first use, so that `macft --help` starts at once."""
    if name not in __all__:
        raise AttributeError(f"module 'macft' has no attribute {name!r}")
    module = import_module(_DEFINING_MODULES.get(name, "macft.api"))
    return getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
