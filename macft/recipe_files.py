"""Recipes on disk and on the command line: YAML, `key=value` overrides, relative paths and the shipped recipes."""

import os
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path

import yaml

from macft.errors import MacftError, first_line, listing, suggestion
from macft.foreign_configs import explain_foreign_config
from macft.recipe import Machine, Recipe, Settings, explicit_settings, flattened, nested
from macft.recipe_sources import with_paths
from macft.recipe_values import FUNCTION_IN_MEMORY

RecipeLike = Recipe | Settings | str | os.PathLike[str]
"""A recipe, its settings as a dict, the path of its file, or the name of a shipped one."""

ROWS_IN_MEMORY = "(rows given in Python)"
"""What a stored recipe has in the place of data that was a Python object."""

_PATH_KEYS = ("model", "teacher", "output", "data.train", "data.valid", "data.chat_template", "lora.init")
# For these keys, the keywords below are never taken for files, even if files with those names exist.
_PATH_OR_KEYWORD_KEYS = ("data.valid", "data.chat_template")
_KEYWORDS = ("auto", "none", "model", "plain", "plain-tools", "raw")
_DATA_KEYS = ("data.train", "data.valid")
_SCORER_KEYS = ("reward", "train.score")
_TRAINING_ONLY_DATA_KEYS = ("data.train", "data.valid")
_YAML_NULLS = ("", "~", "null", "Null", "NULL")
_MAX_RECIPE_BYTES = 1 << 20


def load_recipe(source: RecipeLike | None, overrides: Sequence[str] | Mapping[str, object] = ()) -> Recipe:
    """Builds a recipe from a source and overrides, with local paths made absolute and the output folder named.

    Paths in a file are relative to that file, and all others to the working folder.
    """
    recipe_name = None
    if source is None:
        settings = {}
    elif isinstance(source, Recipe):
        settings = _with_absolute_paths(explicit_settings(source), Path.cwd())
    elif isinstance(source, dict):
        settings = _with_absolute_paths(flattened(source), Path.cwd())
    else:
        path = find_recipe(Path(source).expanduser())
        settings = _with_absolute_paths(read_settings(path), path.parent)
        recipe_name = path.stem

    changes = flattened(dict(overrides)) if isinstance(overrides, Mapping) else parse_overrides(overrides)
    if "train.epochs" in changes and "train.steps" not in changes:
        settings.pop("train.steps", None)  # It would take the place of the epochs that were asked for.
    settings |= _with_absolute_paths(changes, Path.cwd())

    nested(settings)  # This refuses an unknown key even if its value is null.
    # Null asks for a key's default, but for `data.valid` it means none.
    settings = {key: value for key, value in settings.items() if value is not None or key == "data.valid"}
    if "output" not in settings and "model" in settings:
        run_name = recipe_name or _run_name_for_model(str(settings["model"]))
        settings["output"] = Path.cwd() / "runs" / run_name
    return Recipe(**nested(settings))


def _run_name_for_model(model: str) -> str:
    """Returns the last part of a model's id or path. A revision such as `@refs/pr/1` stays with it."""
    model = re.sub(r"@refs/.*", lambda revision: revision[0].replace("/", "-"), model)
    return Path(model).name.lower()


def source_settings(flat: Settings) -> tuple[Machine, Settings]:
    """Validates the settings of a command that takes no recipe.

    It returns the `machine` section, and those `data` settings that were given, by their names within the section.
    """
    sections = nested(flat)
    training_keys = [key for key in flat if _is_for_training_only(key)]
    if training_keys:
        raise MacftError(
            f"{listing(training_keys)} applies to training only. This command takes machine.* and data.*_column."
        )
    machine = sections.get("machine", {})
    data = sections.get("data", {})
    # A recipe with placeholders for its required keys gives the same checks and messages as in training.
    recipe = Recipe(model="unused", machine=machine, data={"train": "", **data})
    return recipe.machine, {name: getattr(recipe.data, name) for name in data}


def _is_for_training_only(key: str) -> bool:
    return key in _TRAINING_ONLY_DATA_KEYS or not key.startswith(("machine.", "data."))


# The command line.


def parse_overrides(overrides: Sequence[str]) -> Settings:
    """Parses `key=value` arguments. A list or a mapping is read as YAML, and any other value stays text."""
    changes: Settings = {}
    for override in overrides:
        key, equals_sign, text = override.partition("=")
        if not equals_sign:
            raise MacftError(f"Expected key=value, such as lora.rank=8, but got {override!r}.")
        if text.lstrip().startswith(("[", "{")):
            changes[key.strip()] = _parse_yaml(text, origin=key)
        else:
            changes[key.strip()] = _none_if_null(text)
    return changes


def parse_tries(tries: Sequence[str]) -> dict[str, list[object]]:
    """Parses a sweep's `key=a,b` arguments. A value that is itself a list has brackets: `key=all,[q_proj,v_proj]`."""
    values_by_key: dict[str, list[object]] = {}
    for argument in tries:
        key, _, text = argument.partition("=")
        key = key.strip()
        text = text.strip()
        if not text.strip(", ") or key in values_by_key:
            raise MacftError(f"Expected --try key=a,b once for each key, such as lora.rank=8,16, but got {argument!r}.")
        values_by_key[key] = [value for value in _split_values(text, key) if value != ""]
    return values_by_key


def _split_values(text: str, key: str) -> Sequence[object]:
    """Splits a text at the commas that lie outside any brackets."""
    if "[" not in text and "{" not in text:
        return [value.strip() for value in text.split(",")]
    values = _parse_yaml(f"[{text}]", origin=key)
    if not isinstance(values, list):
        raise MacftError(f"Expected --try key=a,b, but the brackets in {key}={text} do not match.")
    return values


# Reading and writing files.


def shipped_recipes() -> dict[str, Path]:
    """Returns the recipe files that come with macft, by name."""
    package = Path(__file__).parent
    # A wheel carries the folder inside the package, and a checkout has it beside the package.
    folder = package / "recipes"
    if not folder.is_dir():
        folder = package.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_recipe(path: Path) -> Path:
    """Returns the file at this path, or else the shipped recipe that has this name."""
    if path.is_file():
        return path.absolute()
    name = str(path)
    shipped = shipped_recipes()
    if name not in shipped:
        hint = suggestion(name, shipped) or f" The shipped ones are {listing(shipped)}."
        raise MacftError(f"There is no recipe file or shipped recipe named {name}.{hint}")
    return shipped[name]


def read_settings(path: Path) -> Settings:
    """Reads a recipe file's settings by dotted key, without validating them."""
    if path.stat().st_size > _MAX_RECIPE_BYTES:
        raise MacftError(f"{path} is over 1 MiB, too large for a recipe. Data goes in data.train=FILE.")
    document = _parse_yaml(path.read_bytes(), origin=str(path)) or {}
    if not isinstance(document, dict):
        raise MacftError(f"{path} is not a recipe: it should hold lines such as `model: NAME`.")
    # This drops an empty section too.
    document = {key: value for key, value in document.items() if value not in _YAML_NULLS}
    explanation = explain_foreign_config(path.name, {str(key): value for key, value in document.items()})
    if explanation:
        raise MacftError(explanation)
    return {key: _none_if_null(value) for key, value in flattened(document).items()}


def recipe_yaml(recipe: Recipe) -> str:
    """Writes every setting of a recipe as YAML."""
    return yaml.safe_dump(nested(plain_settings(recipe)), sort_keys=False, allow_unicode=True)


def plain_settings(recipe: Recipe) -> Settings:
    """Returns every setting by dotted key, as values that YAML and JSON can hold."""
    flat = flattened(recipe)
    for key in _DATA_KEYS:
        flat[key] = with_paths(flat[key], lambda path: path if isinstance(path, str | float) else ROWS_IN_MEMORY)
    if flat["machine.memory"] != "auto":
        flat["machine.memory"] = int(flat["machine.memory"])
    return _map_scorers(flat, lambda scorer: FUNCTION_IN_MEMORY if callable(scorer) else scorer)


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar as text, so that a label `no` stays "no", and refuses a key that is given twice."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> object:
        # Aliases of lists of aliases let a few lines stand for billions of values.
        if node in self.constructed_objects and not isinstance(node, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="an alias may repeat only a single value", problem_mark=node.start_mark)
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        seen_keys = set()
        for key_node, _ in node.value:
            key = str(key_node.value)
            if key in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"{key} is given twice", problem_mark=key_node.start_mark)
            seen_keys.add(key)
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str | bytes, origin: str) -> object:
    """Parses YAML into text, lists and dicts. `origin` names the file or the key in an error."""
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        if error.problem_mark:
            origin += f", line {error.problem_mark.line + 1}"
        raise MacftError(f"{origin} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise MacftError(f"{origin} is not valid YAML in UTF-8: {first_line(error)}.") from None


def _none_if_null(value: object) -> object:
    return None if value in _YAML_NULLS else value


# Paths in settings.


def without_scorers_folders(flat: Settings) -> Settings:
    """Returns plain settings in which each `FOLDER/FILE.py:NAME` has lost its folder."""
    return _map_scorers(flat, lambda scorer: Path(str(scorer)).name)


def _map_scorers(flat: Settings, convert: Callable[[object], object]) -> Settings:
    """Returns a copy of the settings, with `convert` applied to each scorer that they name."""
    converted = dict(flat)
    for key in _SCORER_KEYS:
        if key not in flat:
            continue
        if isinstance(flat[key], list | tuple):
            converted[key] = [convert(scorer) for scorer in flat[key]]
        else:
            converted[key] = convert(flat[key])
    return converted


def _with_absolute_paths(flat: Settings, folder: Path) -> Settings:
    """Returns a copy of the settings in which local paths, those of scorers too, are resolved against `folder`."""
    if isinstance(flat.get("reward"), str):
        flat = flat | {"reward": flat["reward"].split(",")}
    flat = _map_scorers(flat, lambda scorer: _absolute_scorer(scorer, folder))
    for key in _PATH_KEYS:
        if key in flat and key in _DATA_KEYS:
            flat[key] = with_paths(flat[key], partial(_absolute_path, key, folder=folder))
        elif key in flat:
            flat[key] = _absolute_path(key, flat[key], folder)
    return flat


def _absolute_scorer(scorer: object, folder: Path) -> object:
    if isinstance(scorer, str) and ".py:" in scorer.lower():
        return os.path.normpath(folder / Path(scorer.strip()).expanduser())
    return scorer


def _absolute_path(key: str, value: object, folder: Path) -> object:
    """Resolves a value that names local files. Any other may be rows, a Hub id, a keyword or a fraction, and stays."""
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.fspath(value)
    if not text or (key in _PATH_OR_KEYWORD_KEYS and text in _KEYWORDS):
        return text

    path = folder / Path(text).expanduser()
    # A data file is local even if it is missing, so that the error can name it. The suffix of 0.1 is no extension.
    is_data_file = key.startswith("data.") and path.suffix[1:].isalpha()
    is_written_as_path = text.startswith(("./", "../", "~"))
    if key == "output" or is_data_file or is_written_as_path or os.path.lexists(path):
        return os.path.normpath(path)
    return text
