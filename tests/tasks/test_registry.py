"""The lists of tasks and scorers, and what a recipe is told when it names something that is not on them."""

import re
from pathlib import Path
from typing import get_args

import pytest

import macft
from macft import MacftError
from macft.data.reading.shapes import RowKind
from macft.recipe import KEYS, TaskName
from macft.recipe_files import load_recipe
from macft.recipe_values import SCORERS
from macft.tasks.registry import TASKS
from macft.tasks.scoring.builtin_scorers import BUILTIN_SCORERS


def test_the_recipe_lists_every_task_and_scorer():
    assert get_args(TaskName) == tuple(TASKS)
    assert tuple(BUILTIN_SCORERS) == SCORERS
    for name in TASKS:
        assert f"`{name}`" in KEYS["task"].description


def test_no_code_outside_the_package_tests_a_tasks_name_or_class():
    names = "|".join(TASKS)
    classes = "|".join(["Classifier", "PreferenceTask", *(task.__name__ for task in TASKS.values())])
    name_test = rf"""(==|!=| in) [(\[{{]?["']({names})["']"""
    class_test = rf"(isinstance\(.*, |issubclass\(.*, | is (not )?)({classes})\b"
    package = Path(macft.__file__).parent
    for path in package.rglob("*.py"):
        if not path.is_relative_to(package / "tasks"):
            assert not re.search(f"{name_test}|{class_test}", path.read_text("utf-8")), path


@pytest.mark.parametrize("kind", RowKind)
def test_each_kind_of_row_is_inferred_as_one_task(kind):
    assert sum(task.inferred_from is kind for task in TASKS.values()) == 1


@pytest.mark.parametrize(
    ("override", "start"),
    [
        ("task=classifier", "Unknown task 'classifier'. Did you mean 'classify'? The tasks are auto, sft, classify, "),
        ("task=xyz", "Unknown task 'xyz'. The tasks are auto, "),
        ("method=qlora", "Unknown method 'qlora'. Did you mean 'lora'? The methods are lora, dora, full."),
        ("train.schedule=cos", "Unknown train.schedule value 'cos'. Did you mean 'cosine'? The choices are linear, "),
        ("machine.backend=pytorch", "Unknown machine.backend value 'pytorch'. Did you mean 'torch'? The choices are "),
        ("quantize=7", "Unknown quantize value '7'. The choices are auto, none, 2, 3, 4, 5, 6, 8."),
        ("train.score=exakt", "train.score: Unknown scorer 'exakt'. Did you mean 'exact'? The scorers are exact, "),
    ],
)
def test_an_unknown_choice_is_answered_with_the_nearest_and_the_list(override, start):
    with pytest.raises(MacftError) as refusal:
        load_recipe({"model": "a/b", "data.train": "rows.csv"}, [override])
    assert str(refusal.value).startswith(start)
