"""Comparing what an export holds with its source: each tensor, the tokenizer, the config and the stop tokens.

Comparing outputs cannot take the place of this. At 4 bits, rounding moves them further than a lost adapter does.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from macft.adapters.adapter import MAGNITUDE, A, Adapter, B
from macft.adapters.source import Source
from macft.convert.request import ExportRequest
from macft.convert.stop_tokens import stop_tokens
from macft.errors import MacftError
from macft.models.blocks import FLOAT32_TENSORS
from macft.models.identity import is_same_model
from macft.models.tokenization.loading import has_tokenizer
from macft.models.weights.quantization import Quantized, Weight, as_float32
from macft.models.weights.store import Weights
from macft.models.weights.tensor_files import FLOATS

SAMPLE_TEXTS = [
    "What is the capital of France? Answer in one word.",
    "def add(a, b):\n    return a + b  # 12 + 30 = 42",
    "Das Café öffnet um neun. 你好，世界。",
]

Rounding = Callable[[ExportRequest, str, Weight], np.ndarray]
"""Takes a tensor's name and its exact values, and returns the values that it should read back as."""

# Large tensors are compared in chunks, so that none is held in float32 several times over.
_ROWS_PER_CHUNK = 1024
# A tensor may miss its expected values by this share of the rounding error. That leaves room for a few values at a
# tie, which round the other way if a sum is taken in another order.
_ALLOWED_SHARE_OF_ROUNDING = 0.02
# The relative errors of float32 itself: in one value, and in a product of matrices.
_FLOAT32_ERROR = 1e-7
_MATMUL_ERROR = 1e-5
_PROBE_VECTORS = 4
# A calibrated matrix may be this many steps of its grid from the exact merge, in the root mean square. The nearest
# values are 0.3 steps from it. The share is for scales in bfloat16, and for groups that have only one value.
_ALLOWED_STEPS = 1.5
_ALLOWED_SHARE_OF_NORM = 0.01


class CheckFailed(MacftError):
    """An export differs from its source. `reason` completes the message, as in "it would stop at other tokens"."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The export failed its check, and was not kept: {reason}.")


class WrongTensor(CheckFailed):
    """A tensor of an export is missing, is left over, or has the wrong shape or values."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} does not match the source")


def check_tokenizer_and_config(source: Source, exported: Source) -> None:
    """Checks that the export tokenizes some texts as the source does, and that its config is for the same model."""
    if has_tokenizer(source.model.tokenizer_folder):
        exported_ids = exported.model.tokenizer.encode(SAMPLE_TEXTS)
        if exported_ids != source.model.tokenizer.encode(SAMPLE_TEXTS):
            raise CheckFailed("its tokenizer gives other tokens")
        if exported.model.tokenizer.special_prefix_and_suffix != source.model.tokenizer.special_prefix_and_suffix:
            raise CheckFailed("its tokenizer puts other special tokens around a text")
    if not is_same_model(exported.model.spec, source.model.spec):
        raise CheckFailed("its config describes another model")
    if exported.metadata.sentence_modules != source.metadata.sentence_modules:
        raise CheckFailed("its pooling, dense layers, prompts or length limit differ")


def check_stop_tokens(source: Source, exported: Source) -> None:
    """Checks that an exported language model ends its completions where the source does."""
    if not source.has_lm_head or not has_tokenizer(source.model.tokenizer_folder):
        return
    if exported.model.tokenizer.model_stops != set(stop_tokens(source)):
        raise CheckFailed("it would stop at other tokens")


def check_adapter(source: Adapter, exported: Adapter) -> None:
    """Checks that an exported adapter makes the same update to each layer, whatever its ranks and scales are."""
    for module in sorted(source.scales.keys() | exported.scales.keys()):
        expected = _probe_update(source, module)
        error = np.linalg.norm(_probe_update(exported, module) - expected)
        if not error <= _MATMUL_ERROR * np.linalg.norm(expected):  # Written so that NaN fails.
            raise WrongTensor(module)

    magnitudes = {name: tensor for name, tensor in source.tensors.items() if name.endswith(MAGNITUDE)}
    for name, tensor in (source.head | magnitudes).items():
        if not np.array_equal(tensor, exported.tensors.get(name, [])):
            raise WrongTensor(name)


def _probe_update(adapter: Adapter, module: str) -> np.ndarray:
    """Returns a module's update times a few fixed random vectors, which costs far less than the update itself."""
    if module not in adapter.scales:
        return np.zeros(1)
    a = adapter.tensors[f"{module}.{A}"]
    b = adapter.tensors[f"{module}.{B}"]
    vectors = np.random.default_rng(0).standard_normal((a.shape[-1], _PROBE_VECTORS))
    return adapter.scales[module] * (b @ (a @ vectors))


def check_merged_tensors(request: ExportRequest, exported: Weights, rounded: Rounding) -> None:
    """Checks that each tensor of a merged model is what rounding the exact merge gives."""
    for name, exact in intended_tensors(request):
        if name not in exported:
            raise WrongTensor(name)
        actual = exported.weight(name)
        if tuple(actual.shape) != tuple(exact.shape):
            raise WrongTensor(name)

        comparison = RoundingComparison()
        for rows in _chunks(exact.shape):
            exact_rows = as_float32(exact[rows])
            expected_rows = exact_rows if name.endswith(FLOAT32_TENSORS) else rounded(request, name, exact[rows])
            comparison.add(as_float32(actual[rows]), expected_rows, exact_rows)
        if not comparison.matches:
            raise WrongTensor(name)


def check_tower(request: ExportRequest, exported: Weights) -> None:
    """Checks that each tensor of the vision tower is the exact merge, in the export's float type."""
    for name in request.tower_tensors:
        if name not in exported:
            raise WrongTensor(name)
        if not is_rounded_from(exported.weight(name), exact_tower_tensor(request, name), FLOATS[request.dtype]):
            raise WrongTensor(name)


def is_rounded_from(actual: Weight, exact: np.ndarray, dtype: np.dtype) -> bool:
    """Tells whether a tensor holds the float32 values `exact`, rounded to `dtype`."""
    if tuple(actual.shape) != exact.shape:
        return False
    expected = as_float32(exact.astype(dtype))
    if np.array_equal(as_float32(actual), expected):  # This holds for infinite values too.
        return True
    comparison = RoundingComparison()
    comparison.add(as_float32(actual), expected, exact)
    return comparison.matches


def _chunks(shape: tuple[int, ...]) -> list[slice]:
    """Splits a tensor's first axis. For a stack of experts, the rows of each expert count towards a chunk's size."""
    step = _ROWS_PER_CHUNK
    if len(shape) >= 3:
        step = 1 + _ROWS_PER_CHUNK // shape[1]
    return [slice(start, start + step) for start in range(0, shape[0], step)]


@dataclass
class RoundingComparison:
    """Sums of squares over the chunks of one tensor, which tell whether it was rounded as it should have been."""

    squared_error: float = 0.0
    squared_rounding: float = 0.0
    squared_norm: float = 0.0

    def add(self, actual: np.ndarray, expected: np.ndarray, exact: np.ndarray) -> None:
        """Adds one chunk: as it was read back, as it should be after rounding, and as it was before rounding."""
        self.squared_error += _sum_of_squares(actual - expected)
        self.squared_rounding += _sum_of_squares(expected - exact)
        self.squared_norm += _sum_of_squares(exact)

    @property
    def matches(self) -> bool:
        """Whether the error is small beside the change that rounding makes."""
        allowed = _ALLOWED_SHARE_OF_ROUNDING * self.squared_rounding**0.5 + _FLOAT32_ERROR * self.squared_norm**0.5
        return self.squared_error**0.5 <= allowed


def _sum_of_squares(values: np.ndarray) -> float:
    return float(np.vdot(values, values))


def intended_tensors(request: ExportRequest) -> Iterator[tuple[str, Weight]]:
    """Yields each tensor as the writer should have got it: exact, or as calibration has rounded it.

    Calibration's choices cannot be repeated here. But whatever it chose must lie within a few steps of the exact merge.
    """
    for name, exact in exact_tensors(request):
        if name not in request.rounded:
            yield name, exact
            continue
        rounded = request.rounded[name]
        if not _is_near(rounded, exact):
            raise WrongTensor(name)
        del exact
        yield name, rounded


def _is_near(rounded: Quantized, exact: Weight) -> bool:
    if rounded.shape != tuple(exact.shape):
        return False
    comparison = RoundingComparison()
    for rows in _chunks(exact.shape):
        values = as_float32(rounded[rows])
        comparison.add(values, values, as_float32(exact[rows]))
    squared_steps = rounded.group_size * _sum_of_squares(as_float32(rounded.scales))
    allowed = _ALLOWED_STEPS * squared_steps**0.5 + _ALLOWED_SHARE_OF_NORM * comparison.squared_norm**0.5
    return comparison.squared_rounding**0.5 <= allowed


def exact_tensors(request: ExportRequest) -> Iterator[tuple[str, Weight]]:
    """Yields each tensor that a merged model must have, before any rounding.

    This repeats the work of `merging.py` on purpose, so that a fault there does not cancel out in the check.
    """
    base = request.base
    adapter = request.source.adapter
    spec = base.spec

    names = list(base.outside_blocks())
    if not adapter.head:
        for name in (f"{spec.lm_head}.weight", "lm_head.bias"):
            if name in base and name not in names:
                names.append(name)
    for name in names:
        yield name, base.weight(name)

    interleaved = spec.family.interleaved_experts
    for index, block in enumerate(spec.blocks):
        for name_in_block, weight in base.block(index):
            path, output_rows = block.adapted_as(name_in_block.removesuffix(".weight"), interleaved=interleaved)
            module = f"{block.prefix}.{path}"
            name = f"{block.prefix}.{name_in_block}"
            if module in adapter.scales:
                # It gets no name here, so that the caller can free it.
                yield name, _with_update(weight, adapter, module, output_rows)
            else:
                yield name, adapter.tensors.get(name, weight)  # Full tuning replaces the tensor.
    yield from adapter.head.items()


def exact_tower_tensor(request: ExportRequest, name: str) -> np.ndarray:
    """Returns a tensor of the vision tower in float32, as `exact_tensors` would."""
    adapter = request.source.adapter
    weight = request.base.weight(name)
    module = name.removesuffix(".weight")
    if module in adapter.scales:
        return _with_update(weight, adapter, module, slice(None))
    return as_float32(adapter.tensors.get(name, weight))


def _with_update(weight: Weight, adapter: Adapter, module: str, output_rows: slice) -> np.ndarray:
    merged = adapter.update(module, output_rows)
    for rows in _chunks(merged.shape):
        merged[rows] += as_float32(weight[rows])
    magnitude = adapter.tensors.get(f"{module}.{MAGNITUDE}")
    if magnitude is None:
        return merged
    row_norms = np.sqrt(np.square(merged).sum(axis=1))
    return merged * (magnitude / row_norms)[:, None]
