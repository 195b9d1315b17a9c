"""`python -m installs KIND WORDS...` runs `macft WORDS...`. With no words, it runs each line of its input.

KIND is `mac`, `mac-compiled` or `torch`. Only `mac-compiled` compiles the GPU's blocks, and so has a working g++.
"""

import ctypes.util
import io
import json
import os
import sys
import tempfile
import traceback
from contextlib import redirect_stderr, redirect_stdout
from importlib.machinery import PathFinder
from pathlib import Path

TORCH_PACKAGES = ("torch", "triton", "peft", "trl", "accelerate", "kernels")


def hide(packages):
    """In a developer's environment. CI's really lack them."""

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, name, *args):
            return None if name in packages else super().find_spec(name, *args)

    sys.meta_path[sys.meta_path.index(PathFinder)] = Finder


def become_a_mac(folder, *, compiles):
    from . import macos

    hide(TORCH_PACKAGES)
    os.environ.pop("MLX_DISABLE_COMPILE", None)
    macos.install(folder, has_compiler=compiles)
    if blas := ctypes.util.find_library("openblas"):
        ctypes.CDLL(blas, ctypes.RTLD_GLOBAL)  # MLX's own BLAS is forty times slower.

    from . import metal, timing

    metal.Metal(compiles=compiles).install(setattr)
    timing.shrink(setattr)


def run(words):
    from macft.cli import main

    sys.argv = ["macft", *words]
    main()


def run_each_line():
    """Starting Python for each command would take longer than most commands do."""
    for line in sys.stdin:
        request = json.loads(line)
        os.chdir(request["folder"])
        out, err, status = io.StringIO(), io.StringIO(), 0
        with redirect_stdout(out), redirect_stderr(err):
            try:
                run(request["words"])
            except SystemExit as ending:
                status = ending.code
            except Exception:  # noqa: BLE001 (reported as Python would)
                traceback.print_exc()
                status = 1
        print(json.dumps([status, out.getvalue(), err.getvalue()]), flush=True)


kind, *words = sys.argv[1:]
with tempfile.TemporaryDirectory() as folder:
    if kind == "torch":
        hide(("mlx", "mlx_lm"))
    else:
        become_a_mac(Path(folder), compiles={"mac": False, "mac-compiled": True}[kind])
    run(words) if words else run_each_line()
