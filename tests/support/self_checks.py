"""Running a single self-check."""

from dataclasses import replace
from pathlib import Path

from macft.backends.choice import choose_device
from macft.backends.self_check import checks, runner
from macft.recipe import Machine
from tests.support.machines import TORCH


def after_check_of(path, dtype, monkeypatch):
    """Returns a CPU that has one of `MODEL_PATHS` turned on, after the self-check of that path alone."""

    def only_this_check(*args, **options):
        return [check for check in checks.checks_for(*args, **options) if check.name == path]

    monkeypatch.setenv("MACFT_CACHE", str(Path("own-cache").absolute()))
    monkeypatch.setattr(runner, "checks_for", only_this_check)
    device = choose_device(Machine(**TORCH | {"dtype": dtype}))
    return runner.self_checked(replace(device, model_paths=frozenset({path})))
