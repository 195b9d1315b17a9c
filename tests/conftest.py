import ctypes.util
import gc
import itertools
import os
import sys
import threading
from dataclasses import replace
from importlib import metadata

import pytest

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tiny models gain nothing from threads, and the tests run in parallel.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
if sys.platform == "linux":
    os.environ.setdefault("MLX_DISABLE_COMPILE", "1")  # Each fused kernel costs a run of g++. See `mlx_compiles`.
    if blas := ctypes.util.find_library("openblas"):
        ctypes.CDLL(blas, ctypes.RTLD_GLOBAL)  # MLX's own BLAS is forty times slower.
pytest.register_assert_rewrite("tests.support")

import macft  # noqa: E402
from macft.backends import versions  # noqa: E402
from macft.backends.devices import Device  # noqa: E402
from macft.backends.tower import Tower  # noqa: E402
from macft.data.batching.batches import Batcher  # noqa: E402
from macft.data.general import short_chats  # noqa: E402
from macft.recipe import nested  # noqa: E402
from tests.support import machines, pairs, samples, tiny, tiny_vision  # noqa: E402
from tests.support.hub_server import TOKEN, Hub  # noqa: E402

INSTALLED_AS_TESTED = {
    name: (*(found.version.partition("+")[0] for found in metadata.distributions(name=name)), *tested)
    for name, tested in versions.TESTED.items()
}


def pytest_addoption(parser):
    parser.addoption("--hub", action="store_true", help="also run the tests that download small public models")
    parser.addoption("--slow", action="store_true", help="also run the longest tests")
    parser.addoption("--mac-python", help="a Python that has the built wheel and MLX, for the simulated Mac")
    parser.addoption("--torch-python", help="a Python that has the built wheel and torch")


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    for item in items:
        marker = item.get_closest_marker("slow_except")
        if marker and not any(f"-{case}-" in f"-{item.callspec.id}-" for case in marker.args):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and not item.config.getoption("--hub"):
        pytest.skip("downloads a model; run with --hub")
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("takes long; run with --slow")
    gc.collect()  # Once frozen, the last test's garbage would keep its arrays for good.
    gc.freeze()  # Closing a model collects garbage, which would walk every object of every library.


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(scope="session")
def _passed_self_checks(tmp_path_factory):
    return tmp_path_factory.mktemp("self-check")


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, tmp_path_factory, monkeypatch, _passed_self_checks):
    """A device proves itself once for all tests, as it does once for all runs."""
    cache = tmp_path_factory.mktemp("cache")
    (cache / "self-check").symlink_to(_passed_self_checks)
    monkeypatch.setenv("MACFT_CACHE", str(cache))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _short_answers_in_reports(monkeypatch):
    monkeypatch.setattr("macft.report.page._ANSWER_TOKENS", 4)  # A random model never stops by itself.


@pytest.fixture(autouse=True)
def _few_general_chats(monkeypatch):
    monkeypatch.setattr("macft.training.forgetting.short_chats", lambda: short_chats()[:2])


@pytest.fixture(autouse=True)
def _short_calibration(monkeypatch):
    monkeypatch.setattr("macft.convert.quantizing.steps.TUNING_STEPS", 3)  # All of them take seconds for each export.


@pytest.fixture(params=machines.MACHINES)
def machine(request):
    """Each backend and device here, in float32."""
    return dict(machines.MACHINES[request.param])


@pytest.fixture
def mlx_compiles():
    mx = pytest.importorskip("mlx.core")
    mx.enable_compile()
    yield
    if "MLX_DISABLE_COMPILE" in os.environ:
        mx.disable_compile()


@pytest.fixture
def peak_of_this_test(monkeypatch):
    """MLX counts the whole process's memory, and the fixtures of other tests may hold models open."""
    mx = pytest.importorskip("mlx.core")
    active_memory = mx.get_active_memory
    peak_memory = mx.get_peak_memory
    held = active_memory()
    monkeypatch.setattr(mx, "get_active_memory", lambda: max(0, active_memory() - held))
    monkeypatch.setattr(mx, "get_peak_memory", lambda: max(0, peak_memory() - held))


@pytest.fixture
def arrangements(monkeypatch):
    """Every micro-batch that a model is given."""
    filled = []
    fill = Batcher.fill

    def recording_fill(batcher, arrangement, *arguments, **options):
        filled.append(arrangement)
        return fill(batcher, arrangement, *arguments, **options)

    monkeypatch.setattr(Batcher, "fill", recording_fill)
    return filled


@pytest.fixture
def as_on_a_mac(monkeypatch):
    """MLX on a CPU takes Metal's route for each product and each shape of attention."""
    for method in (Device.uses, Device.materializes_scores, Device.batcher):

        def on_metal(device, *given, method=method):
            return method(replace(device, name="gpu") if device.backend == "mlx" else device, *given)

        monkeypatch.setattr(Device, method.__name__, on_metal)


@pytest.fixture
def simulated_mac(monkeypatch):
    """Call it for a simulated Mac in this process, beside torch as the reference."""
    if sys.platform != "linux":
        pytest.skip("the simulation is of Metal on Linux")
    pytest.importorskip("mlx.core")
    import macft.api  # noqa: F401
    from tests.installs import macos, metal, timing

    def install(**settings):
        import macft.backends.mlx.model_runner  # noqa: F401 (its modules must be loaded to be told)

        macos.install_in_loaded_modules(monkeypatch.setattr)
        macos.fcntl_calls.clear()
        monkeypatch.setattr("macft.training.awake.sys", sys)  # There is no caffeinate.
        timing.shrink(monkeypatch.setattr)
        return metal.Metal(**settings).install(monkeypatch.setattr)

    return install


@pytest.fixture(autouse=True)
def _these_versions_are_tested(monkeypatch):
    """A new release of a library must not change which paths the tests take."""
    monkeypatch.setattr("macft.backends.versions.TESTED", INSTALLED_AS_TESTED)


@pytest.fixture
def sliced_head(monkeypatch):
    """A tiny model's output head counts as a large one."""
    monkeypatch.setattr("macft.backends.placement.HEAD_SLICE_VALUES", 64 * 70)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    made = {}

    def get(family="llama", **changes):
        key = family, repr(changes)
        if key not in made:
            made[key] = tiny.make_model(tmp_path_factory.mktemp(family), family, **changes)
        return made[key]

    return get


@pytest.fixture(scope="session")
def tiny_vision_model(tmp_path_factory):
    made = {}

    def get(family="idefics3", **changes):
        key = family, repr(changes)
        if key not in made:
            made[key] = tiny_vision.make_model(tmp_path_factory.mktemp(f"{family}-instruct"), family, **changes)
        return made[key]

    return get


@pytest.fixture(scope="session")
def pair_model(tmp_path_factory):
    """Like `tiny_model`, with a tokenizer that joins pairs of texts as the family's real ones do."""
    made = {}

    def get(family, **changes):
        key = family, repr(changes)
        if key not in made:
            made[key] = pairs.make_model(tmp_path_factory.mktemp(family), family, **changes)
        return made[key]

    return get


@pytest.fixture
def tower_log(monkeypatch):
    """Lists what any vision tower does: `load` or `load alone`, `encode` for each image, and `close`."""
    log = []
    load = Tower.__init__
    encode = Tower.encode

    def logged_load(tower, weights, device, is_alone):
        log.append("load alone" if is_alone else "load")
        close = tower.close
        tower.close = lambda: log.append("close") or close()
        load(tower, weights, device, is_alone)

    monkeypatch.setattr(Tower, "__init__", logged_load)
    monkeypatch.setattr(Tower, "encode", lambda tower, tiles: log.append("encode") or encode(tower, tiles))
    return log


@pytest.fixture
def llama(tiny_model):
    return tiny_model()


@pytest.fixture
def chats(tmp_path):
    return samples.write_rows(tmp_path / "chats.jsonl", samples.chats())


@pytest.fixture
def train(tmp_path, llama, chats, monkeypatch):
    """Trains a few steps and returns the run folder. Keys are a recipe's, with `__` for the dot."""
    numbers = itertools.count()

    def run(machine=machines.TORCH, callback=None, report=False, overwrite=False, extend=False, **changes):
        settings = {"model": llama, "data.train": chats, "data.valid": 0.2, "output": tmp_path / f"run-{next(numbers)}"}
        settings |= {"lora.rank": 4, "train.steps": 6, "train.batch_size": 4, "train.learning_rate": 3e-3}
        settings |= {f"machine.{key}": value for key, value in machine.items()}
        settings |= {key.replace("__", "."): value for key, value in changes.items()}
        with monkeypatch.context() as patch:
            if not report:  # It takes longer than the training.
                patch.setattr("macft.report.page.write_report", lambda *_: None)
            macft.train(nested(settings), callback=callback, overwrite=overwrite, extend=extend)
        return settings["output"]

    return run


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        settings = {
            "ENDPOINT": server.url,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": str(tmp_path / "downloads"),
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_TOKEN_PATH": str(tmp_path / "none"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
        server.shutdown()
