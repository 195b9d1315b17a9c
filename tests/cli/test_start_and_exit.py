"""What the `macft` program leaves out at its start and its end, and that nothing is lost by it."""

import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import macft
from macft.backends import host_memory
from macft.backends.choice import may_need_module
from macft.models.weights import tensor_files
from macft.recipe import Machine
from tests.support import runs, samples
from tests.support.machines import MLX, TORCH, needs_mlx

# Each takes from a tenth of a second to two seconds. A float32 model needs no ml_dtypes.
SLOW_LIBRARIES = {"torch", "sklearn", "pandas", "datasets", "gguf", "ml_dtypes", "matplotlib", "scipy"}

# Its reward comes from a model of its own, and it never closes its log.
SCORER = """
import transformers

log = open("answers.log", "w")
assert transformers.LlamaForCausalLM.forward


def score(answer, row):
    log.write("scored\\n")
    return 1.0
"""

# This stands for the program, with a command that ends as STATUS says.
PROGRAM = """
import atexit, sys
import macft.cli
from macft.backends import host_memory
from macft.cli import process, program

class Garbage:
    def __del__(self, write=sys.stderr.write):
        write("torn down")

def command():
    process.skip_teardown()
    host_memory.allow_freezing_imports()
    host_memory.freeze_imports()
    print("result", end="")
    sys.exit(3)

garbage = Garbage()
garbage.cycle = garbage  # Only a collection frees it.
atexit.register(print, ", cleaned up", end="")
macft.cli.main = command
"""


def run_python(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])} | variables
    environment.pop("PYTHONUNBUFFERED", None)
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)


def slow_imports_of(*words, program=("-m", "macft")):
    """Runs a command in a process of its own. An import that was refused has no submodules."""
    ended = run_python("-X", "importtime", *program, *words)
    assert ended.returncode == 0, ended.stderr[-2000:]
    assert "nanobind" not in ended.stderr
    modules = [line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()]
    return {library for library in SLOW_LIBRARIES if any(name.startswith(f"{library}.") for name in modules)}


def test_the_python_api_imports_no_slow_library():
    assert slow_imports_of(program=("-c", "import macft.api")) == set()


@pytest.mark.slow
@pytest.mark.parametrize("command", [["data"], ["plan", "--hardware", "rtx-4090"]], ids=["data", "plan"])
def test_a_command_that_loads_no_model_imports_no_slow_library(command, llama, chats):
    assert slow_imports_of(*command, f"model={llama}", f"data.train={chats}") == set()


@pytest.mark.slow
@needs_mlx
def test_commands_on_mlx_do_not_import_torch_and_give_the_same_run(llama, chats, train):
    machine = runs.machine_words(MLX)
    settings = [f"model={llama}", f"data.train={chats}", "data.valid=0.2", "output=run", "lora.rank=4"]
    settings += ["train.steps=2", "train.batch_size=4", "train.learning_rate=3e-3", "train.max_new_tokens=2"]
    # This run also takes the device through its self-check, which is done only once.
    expected_losses = runs.losses_of(train(MLX, train__steps=2))
    # The report has charts and confidence intervals.
    assert slow_imports_of("train", *settings, *machine) == {"matplotlib", "scipy"}
    assert Path("run/report.html").read_text().rstrip().endswith("</html>")
    np.testing.assert_allclose(runs.losses_of(Path("run")), expected_losses, rtol=1e-5)
    assert slow_imports_of("generate", "run", "Hello", "--max-tokens=2", *machine) == set()


@pytest.mark.slow
@needs_mlx
def test_a_users_scorer_has_torch_and_its_open_files_are_flushed(llama):
    pytest.importorskip("torch")
    Path("scorer.py").write_text(SCORER)
    rows = samples.write_rows(Path("rows.jsonl"), samples.chats()[:2])
    words = ["eval", llama, "--data", rows, "--score", "scorer.py:score", "--max-tokens=1", *runs.machine_words(MLX)]
    assert "torch" in slow_imports_of(*words)
    assert Path("answers.log").read_text() == "scored\n" * 2


@needs_mlx
def test_torch_is_needed_unless_another_backend_comes_first(simulated_mac):
    assert may_need_module(Machine(device="cpu"), "torch")
    assert not may_need_module(Machine(**MLX), "torch")
    simulated_mac()
    assert not may_need_module(Machine(), "torch")
    assert may_need_module(Machine(**TORCH), "torch")


@pytest.mark.parametrize(
    ("call", "variables", "is_torn_down"),
    [
        ("program()", {}, False),
        ("del program; macft.cli.program()", {}, True),  # As under a profiler.
        ("program()", {"WORLD_SIZE": "2", "RANK": "0"}, True),
    ],
    ids=["alone", "wrapped", "rank"],
)
def test_a_quick_exit_keeps_the_status_the_output_and_the_cleanup(call, variables, is_torn_down):
    ended = run_python("-c", PROGRAM + call, **variables)
    assert (ended.returncode, ended.stdout) == (3, "result, cleaned up")
    assert ("torn down" in ended.stderr) == is_torn_down


def test_only_a_command_freezes_objects_and_its_models_are_still_freed(llama, monkeypatch):
    def load_and_close():
        with macft.load(llama, machine=TORCH) as model:
            model.generate("Hello", max_tokens=1)
            loaded = weakref.ref(model._session.engine.model_runner._model)
        assert loaded() is None

    freeze = Mock(wraps=gc.freeze)
    monkeypatch.setattr(gc, "freeze", freeze)
    monkeypatch.setattr(host_memory, "_may_freeze_imports", False)
    load_and_close()
    freeze.assert_not_called()

    host_memory.allow_freezing_imports()
    load_and_close()
    load_and_close()
    freeze.assert_called_once()


@pytest.mark.parametrize("shape", [(1, 4000), (3, 1000), (1001, 7), (5000,)])
def test_a_tensor_that_several_threads_read_is_whole(shape, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "_MIN_BYTES_FOR_A_THREAD", 1000)
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    path = tmp_path / "weights.safetensors"
    tensor_files.write_tensors(path, {"weight": values})
    tensor = tensor_files.list_tensors(path)["weight"]
    np.testing.assert_array_equal(tensor.read(), values)

    os.truncate(path, path.stat().st_size - 4)
    with pytest.raises(tensor_files.DiskError):
        tensor.read()
