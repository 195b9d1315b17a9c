"""Recipes on disk and on the command line: YAML, `key=value` overrides, relative paths and the shipped recipes."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from macft.errors import MacftError, first_line, listing, suggestion
from macft.recipe import FUNCTION_IN_MEMORY, Machine, Recipe, flattened, given_settings, nested

RecipeLike = Recipe | dict[str, Any] | str | os.PathLike[str]

ROWS_IN_MEMORY = "(rows given in Python)"
_PATH_KEYS = ("model", "output", "data.train", "data.valid", "data.chat_template", "lora.init")
_KEYWORDS = ("auto", "none", "model", "plain", "plain-tools", "raw")
_TRAINING_DATA_KEYS = ("data.train", "data.valid", "data.labels")
_NULLS = ("", "~", "null", "Null", "NULL")
_MAX_RECIPE_BYTES = 1 << 20


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar as text, so that a label `no` stays "no", and refuses a key given twice."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        # Aliases of lists of aliases let a few lines stand for billions of values.
        if node in self.constructed_objects and not isinstance(node, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="an alias may repeat only a single value", problem_mark=node.start_mark)
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def shipped_recipes() -> dict[str, Path]:
    package = Path(__file__).parent
    # A wheel carries the folder inside the package, and a checkout beside it.
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_recipe(source: RecipeLike | None, overrides: Sequence[str] | Mapping[str, Any] = ()) -> Recipe:
    """The recipe, with local paths made absolute and the output folder named."""
    name = None
    if isinstance(source, Recipe | dict):
        flat = _anchored(flattened(source) if isinstance(source, dict) else given_settings(source), Path.cwd())
    elif source is not None:
        path = find_recipe(Path(source).expanduser())
        flat, name = _anchored(read_settings(path), path.parent), path.stem
    else:
        flat = {}
    parsed = flattened(dict(overrides)) if isinstance(overrides, Mapping) else parse_overrides(overrides)
    changes = _anchored(parsed, Path.cwd())
    if "train.epochs" in changes and "train.steps" not in changes:
        flat.pop("train.steps", None)
    settings = {key: value for key, value in (flat | changes).items() if value is not None or key == "data.valid"}
    nested(flat | changes)
    if "output" not in settings and "model" in settings:
        model = re.sub(r"@refs/.*", lambda revision: revision[0].replace("/", "-"), str(settings["model"]))
        settings["output"] = Path.cwd() / "runs" / (name or Path(model).name.lower())
    return Recipe(**nested(settings))


def source_settings(flat: dict[str, Any]) -> tuple[Machine, dict[str, Any]]:
    """For a command that takes no recipe: its `machine.*` settings, and those of `data.*` that say how to read."""
    sections = nested(flat)
    if others := [key for key in flat if not key.startswith(("machine.", "data.")) or key in _TRAINING_DATA_KEYS]:
        raise MacftError(f"{listing(others)} applies to training only. This command takes machine.* and data.*_column.")
    checked = Recipe(
        model="unused", machine=sections.get("machine", {}), data={"train": "", **sections.get("data", {})}
    )
    return checked.machine, {key: getattr(checked.data, key) for key in sections.get("data", {})}


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise MacftError(f"Expected key=value, such as lora.rank=8, but got {override!r}.")
        is_collection = value.lstrip().startswith(("[", "{"))
        changes[key.strip()] = _parse(value, key) if is_collection else None if value in _NULLS else value
    return changes


def parse_tries(tries: Sequence[str]) -> dict[str, list[Any]]:
    """From `key=a,b`. A value that is a list has brackets: `lora.targets=all,[q_proj,v_proj]`."""
    found: dict[str, list[Any]] = {}
    for entry in tries:
        key, _, values = (part.strip() for part in entry.partition("="))
        if not values.strip(", ") or key in found:
            raise MacftError(f"Expected --try key=a,b once for each key, such as lora.rank=8,16, but got {entry!r}.")
        listed = _parse(f"[{values}]", key) if "[" in values or "{" in values else map(str.strip, values.split(","))
        found[key] = [value for value in listed if value != ""]
    return found


def read_settings(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_RECIPE_BYTES:
        raise MacftError(f"{path} is over 1 MiB, too large for a recipe. Data goes in data.train=FILE.")
    settings = _parse(path.read_bytes(), str(path)) or {}
    if not isinstance(settings, dict):
        raise MacftError(f"{path} is not a recipe: it should hold lines such as `model: NAME`.")
    flat = flattened({key: value for key, value in settings.items() if value not in _NULLS})
    return {key: None if value in _NULLS else value for key, value in flat.items()}


def recipe_yaml(recipe: Recipe) -> str:
    return yaml.safe_dump(nested(plain_settings(recipe)), sort_keys=False, allow_unicode=True)


def plain_settings(recipe: Recipe) -> dict[str, Any]:
    """Every setting by dotted key, as values that YAML and JSON can hold."""
    flat = flattened(recipe)
    for key in ("data.train", "data.valid"):
        if not isinstance(flat[key], float) and not names_files(flat[key]):
            flat[key] = ROWS_IN_MEMORY
    flat = with_scorers(flat, lambda scorer: FUNCTION_IN_MEMORY if callable(scorer) else scorer)
    if flat["machine.memory"] != "auto":
        flat["machine.memory"] = int(flat["machine.memory"])
    return flat


def with_scorers(flat: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """The same settings, with each scorer that they name changed."""

    def each(value: Any) -> Any:
        return list(map(change, value)) if isinstance(value, list | tuple) else change(value)

    return flat | {key: each(flat[key]) for key in ("reward", "train.score") if key in flat}


def without_scorers_folders(flat: dict[str, Any]) -> dict[str, Any]:
    return with_scorers(flat, lambda scorer: Path(scorer).name)


def names_files(source: Any) -> bool:
    """Whether a data source is one name or a list of names, rather than the rows themselves."""
    first = source[0] if isinstance(source, list | tuple) and source else source
    return isinstance(first, str | os.PathLike)


def find_recipe(path: Path) -> Path:
    if path.is_file():
        return path.absolute()
    shipped = shipped_recipes()
    if str(path) not in shipped:
        hint = suggestion(str(path), shipped) or f" The shipped ones are {listing(shipped)}."
        raise MacftError(f"There is no recipe file or shipped recipe named {path}.{hint}")
    return shipped[str(path)]


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MacftError(f"{origin}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise MacftError(f"{origin} is not valid YAML in UTF-8: {first_line(error)}.") from None


def _anchored(flat: dict[str, Any], folder: Path) -> dict[str, Any]:
    def anchor(key: str, value: Any) -> Any:
        if not names_files(value):
            return value
        if isinstance(value, list | tuple):
            return [anchor(key, item) for item in value]
        text = os.fspath(value)
        path = folder / Path(text).expanduser()
        is_file_name = key.startswith("data.") and path.suffix[1:].isalpha()
        is_local = key == "output" or is_file_name or text.startswith(("./", "../", "~")) or os.path.lexists(path)
        is_keyword = key in ("data.valid", "data.chat_template") and text in _KEYWORDS
        # What is not here may be a Hub id, a keyword or a share.
        return os.path.normpath(path) if text and is_local and not is_keyword else text

    def anchor_scorer(name: Any) -> Any:
        is_file = isinstance(name, str) and ".py:" in name.lower()
        return os.path.normpath(folder / Path(name.strip()).expanduser()) if is_file else name

    listed = {"reward": flat["reward"].split(",")} if isinstance(flat.get("reward"), str) else {}
    flat = with_scorers(flat | listed, anchor_scorer)
    return {key: anchor(key, value) if key in _PATH_KEYS else value for key, value in flat.items()}
