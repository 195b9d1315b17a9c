"""Counts the kernels that a decoded token takes on the simulated Mac, after compiling, beside mlx-lm.

python -m benchmarks.decoding_counts
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx

from benchmarks.kernel_counts import counting, fast_calls_as_kernels
from benchmarks.markdown import table_header, table_row
from benchmarks.narrow_model import write_narrow_model
from macft.adapters.source import open_source
from macft.backends.decoding.sampling import Sampling
from macft.inference.generation.completions import Completion
from macft.inference.generation.generator import Generator
from macft.inference.loading import load_engine
from macft.recipe import Machine
from tests.installs.metal import Metal

# The difference between two depths of one model gives the kernels in a block.
_FEW_LAYERS = 2
_MANY_LAYERS = 4
_PROMPT = [5, 6, 7]
_TOKENS_BEFORE_THE_COUNT = 3

CountKernels = Callable[[Path, Path | None], Counter[str]]
"""Takes a model and perhaps an adapter, and returns one token's kernels by primitive."""


def _count_a_later_token(tokens: Iterator[object]) -> Counter[str]:
    for _ in range(_TOKENS_BEFORE_THE_COUNT):
        next(tokens)
    with counting() as counts:
        next(tokens)
    return counts.by_primitive


def with_macft(base: Path, adapter: Path | None) -> Counter[str]:
    with closing(load_engine(open_source(str(adapter or base)), Machine(backend="mlx"))) as engine:
        generator = Generator(engine)
        generator.add(Completion(_PROMPT, stop_tokens=(), sampling=Sampling(temperature=1, seed=0)))
        with fast_calls_as_kernels(), patch("macft.inference.generation.generator.draft", return_value=[]):
            return _count_a_later_token(iter(generator.step, None))


def with_mlx_lm(base: Path, adapter: Path | None) -> Counter[str]:
    import mlx_lm
    from mlx_lm.generate import generate_step
    from mlx_lm.sample_utils import make_sampler

    model, _ = mlx_lm.load(str(base), adapter_path=adapter and str(adapter))
    with fast_calls_as_kernels():
        return _count_a_later_token(generate_step(mx.array(_PROMPT), model, sampler=make_sampler(temp=1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--primitives", action="store_true", help="also list each block's kernels")
    arguments = parser.parse_args()
    Metal().install(setattr)

    with tempfile.TemporaryDirectory() as folder:
        shallow = write_narrow_model(Path(folder) / "shallow", _FEW_LAYERS, packed=True)
        deep = write_narrow_model(Path(folder) / "deep", _MANY_LAYERS, packed=True)

        def kernels_in_a_block(count: CountKernels, has_adapter: bool) -> Counter[str]:
            few, many = (count(model.base, model.adapter if has_adapter else None) for model in (shallow, deep))
            return Counter({name: total // (_MANY_LAYERS - _FEW_LAYERS) for name, total in (many - few).items()})

        print(table_header("Kernels for a block in decoding", "macft", "mlx-lm", "Ratio"))
        for title, has_adapter in (("With LoRA", True), ("With no adapter", False)):
            ours = kernels_in_a_block(with_macft, has_adapter)
            theirs = kernels_in_a_block(with_mlx_lm, has_adapter)
            print(table_row(title, ours.total(), theirs.total(), f"{ours.total() / theirs.total():.2f}"))
            if arguments.primitives:
                print(table_row("", dict(ours), dict(theirs), ""))


if __name__ == "__main__":
    main()
