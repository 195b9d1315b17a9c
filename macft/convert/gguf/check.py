"""Comparing GGUF files with their source: the header, every tensor, and each layer's LoRA."""

import math
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from macft.adapters.adapter import A, Adapter, B, Tensors
from macft.adapters.source import Source
from macft.convert.gguf.header import header_settings
from macft.convert.gguf.layout import GgufLayout, adapted_matrices
from macft.convert.gguf.reader import GgufReader
from macft.convert.gguf.tensor_types import TensorType, at_four_bits, choose_tensor_type, fits_q8_0
from macft.convert.merging import row_chunks
from macft.convert.request import ExportRequest
from macft.convert.verification.contents import (
    CheckFailed,
    RoundingComparison,
    WrongTensor,
    check_adapter,
    intended_tensors,
)
from macft.errors import listing
from macft.models.rope import make_rope
from macft.models.spec import ModelSpec
from macft.models.weights.quantization import Weight, as_float32, dequantize

_VALUES_PER_CHUNK = 1 << 22
# The error of adding one to a norm, or of taking an exponential, and undoing it in float32.
_FLOAT32_TENSOR_TOLERANCE = 1e-6
# A header holds its floats in float32, and RoPE's frequencies are powers of one of those.
_HEADER_TOLERANCE = 1e-7
_ROPE_TOLERANCE = 1e-4
# A frequency of zero reads back as one that has been divided by a huge number.
_ZERO_TOLERANCE = 1e-20


def check_header(reader: GgufReader, spec: ModelSpec) -> None:
    """Checks that the header has the intended settings, and that llama.cpp would get the source's attention from it."""
    layout = GgufLayout(spec)
    intended = header_settings(layout) | {"general.architecture": layout.family.name}
    wrong_keys = [key for key, value in intended.items() if not _is_same(reader.settings.get(key), value)]
    for index in range(spec.num_hidden_layers):
        for key in _wrong_attention_keys(reader, spec, index):
            if key not in wrong_keys:
                wrong_keys.append(key)
    if wrong_keys:
        raise CheckFailed(f"its header has the wrong {listing(wrong_keys)}")


def check_pooling(reader: GgufReader, source: Source) -> None:
    """Checks that llama.cpp would pool an embedding model as it does itself, after the same special tokens."""
    modules = source.metadata.sentence_modules
    if modules is None:
        return
    modes = {gguf.PoolingType.MEAN: ("mean",), gguf.PoolingType.LAST: ("lasttoken",)}
    if modes.get(reader.settings.get("pooling_type", gguf.PoolingType.NONE)) != modules.pooling:
        raise CheckFailed("its header has the wrong pooling_type")
    if reader.special_prefix_and_suffix != source.model.tokenizer.special_prefix_and_suffix:
        raise CheckFailed("llama.cpp would put other special tokens around a text")


def _wrong_attention_keys(reader: GgufReader, spec: ModelSpec, index: int) -> list[str]:
    """Works one layer's attention out from the header as llama.cpp does, without the writer's code, and compares it."""
    attention = spec.blocks[index].attention
    if not attention:
        return []
    settings = reader.settings
    has_window = bool(attention.window) and "attention.sliding_window" in settings

    key_value_heads = settings.get("attention.head_count_kv")
    if isinstance(key_value_heads, list):
        key_value_heads = key_value_heads[index]

    head_dim = settings.get("attention.key_length")
    if has_window:
        head_dim = settings.get("attention.key_length_swa") or head_dim
        window_matches = settings["attention.sliding_window"] == attention.window
    else:
        # If llama.cpp knows of no window, the context must end before the source's window would matter.
        window_matches = settings.get("context_length", math.inf) <= (attention.window or spec.max_position_embeddings)

    matches = {
        "attention.head_count": settings.get("attention.head_count") == attention.heads,
        "attention.head_count_kv": key_value_heads == attention.num_key_value_heads,
        "attention.key_length": head_dim == attention.head_dim,
        "attention.sliding_window": window_matches,
        "rope": _rope_matches(reader, spec, index, has_window),
    }
    return [key for key, is_match in matches.items() if not is_match]


def _rope_matches(reader: GgufReader, spec: ModelSpec, index: int, has_window: bool) -> bool:
    expected = spec.rope(index)
    if expected is None:
        return True
    parameters = spec.rope_parameters(index)
    if parameters.get("truncate") is False:  # llama.cpp always truncates, and the writer has warned of that.
        expected = make_rope(
            parameters | {"truncate": True}, 2 * len(expected.frequencies), spec.max_position_embeddings
        )
    actual = reader.rope(has_window=has_window)
    return (
        _is_same(actual.frequencies, expected.frequencies, _ROPE_TOLERANCE)
        and _is_same(actual.magnitude, expected.magnitude, _ROPE_TOLERANCE)
        and _is_same(actual.long_frequencies, expected.long_frequencies, _ROPE_TOLERANCE)
    )


def _is_same(actual: object, expected: object, tolerance: float = _HEADER_TOLERANCE) -> bool:
    """Compares floats and arrays within a relative tolerance, and anything else exactly."""
    if actual is None or expected is None:
        return actual is expected
    if not isinstance(expected, float | np.ndarray):
        return bool(actual == expected)
    actual_values = np.asarray(actual)
    if actual_values.shape != np.shape(expected):
        return False
    return np.allclose(actual_values, expected, rtol=tolerance, atol=_ZERO_TOLERANCE)


def check_tensors(reader: GgufReader, request: ExportRequest) -> None:
    """Checks that each tensor of a model file is what rounding the source's gives, and that the file has no others."""
    for name, exact in intended_tensors(request):
        if not _tensor_matches(reader, request, name, exact):
            raise WrongTensor(name)
    _check_all_were_read(reader)


def _check_all_were_read(reader: GgufReader) -> None:
    if reader.unread_names:
        raise WrongTensor(min(reader.unread_names))


def _tensor_matches(reader: GgufReader, request: ExportRequest, name: str, exact: Weight) -> bool:
    tensor_type = choose_tensor_type(request, name, exact)
    shape = reader.shape(name)
    if shape is None or math.prod(shape) != math.prod(exact.shape):
        return False
    if tensor_type == TensorType.F32:  # Some of these are stored in another shape.
        actual = reader.weight(name, exact.shape)
        return np.allclose(actual, as_float32(exact), rtol=_FLOAT32_TENSOR_TOLERANCE, atol=_FLOAT32_TENSOR_TOLERANCE)
    if shape != tuple(exact.shape):
        return False

    # A linear layer's rows may be in another order, so it is read in one piece.
    is_linear_layer = len(shape) == 2 and not request.is_embedding_or_head(name)
    whole = reader.weight(name, shape) if is_linear_layer else None
    row_indices = np.arange(shape[0])
    comparison = RoundingComparison()
    for rows in row_chunks(shape, _VALUES_PER_CHUNK):
        comparison.add(
            actual=reader.weight(name, shape, row_indices[rows]) if whole is None else whole[rows],
            expected=_rounded(exact[rows], tensor_type),
            exact=as_float32(exact[rows]),
        )
    return comparison.matches


def _rounded(weight: Weight, tensor_type: TensorType) -> np.ndarray:
    """Returns what a weight should read back as after it is stored in this type, in float32."""
    # Only weights that were in MXFP4 already are stored so.
    if tensor_type == TensorType.MXFP4 or (tensor_type == TensorType.Q8_0 and fits_q8_0(weight)):
        return as_float32(weight)
    if tensor_type != TensorType.Q4_1:
        return gguf.dequantize(gguf.quantize(as_float32(weight), tensor_type), tensor_type)

    # Q4_1 keeps the codes, and holds the scales and biases in float16.
    quantized = at_four_bits(weight)
    scales = as_float32(quantized.scales).astype(np.float16)
    biases = quantized.biases
    if biases is not None:
        biases = as_float32(biases).astype(np.float16)
    return dequantize(replace(quantized, scales=scales, biases=biases))


def read_checked_adapter(request: ExportRequest, path: Path) -> Adapter:
    """Returns the adapter in a file, after checking that it makes the same updates as the source's and no others."""
    spec = request.base.spec
    reader = GgufReader(path, spec)
    intended = {
        "general.architecture": GgufLayout(spec).family.name,
        "general.type": "adapter",
        "adapter.type": "lora",
    }
    wrong_keys = [key for key, value in intended.items() if reader.settings.get(key) != value]
    if wrong_keys:
        raise CheckFailed(f"its adapter's header has the wrong {listing(wrong_keys)}")
    adapter = _read_adapter(reader, spec, request.source.adapter)
    check_adapter(request.source.adapter, adapter)
    _check_all_were_read(reader)
    return adapter


def _read_adapter(reader: GgufReader, spec: ModelSpec, source: Adapter) -> Adapter:
    """Returns the file's LoRA for the source's modules. A module that is missing or has other shapes is left out."""
    tensors: Tensors = {}
    broken_modules = set()
    for matrix in adapted_matrices(spec, source):
        a_name = f"{matrix.module}.{A}"
        b_name = f"{matrix.module}.{B}"
        lora = reader.lora(matrix.name)
        if lora is None:
            broken_modules.add(matrix.module)
            continue
        a, b = lora

        # The gate and up projections of experts are one module. They must have the same A, and each fills half of B.
        module_a = tensors.setdefault(a_name, a)
        module_b = tensors.setdefault(b_name, np.zeros_like(source.tensors[b_name]))
        b_rows = module_b[..., matrix.output_rows, :]
        if np.array_equal(a, module_a) and a.shape == source.tensors[a_name].shape and b.shape == b_rows.shape:
            b_rows[...] = b
        else:
            broken_modules.add(matrix.module)

    modules = [module for module in source.scales if f"{module}.{A}" in tensors and module not in broken_modules]
    return Adapter(tensors, dict.fromkeys(modules, 1.0))  # The reader has folded each scale into B.
