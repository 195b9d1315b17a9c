"""Comparing GGUF files with their source: the header, every tensor, and each layer's LoRA."""

import math
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from macft.adapters.adapter import A, Adapter, B
from macft.convert.format import CheckFailed, refuse_wrong
from macft.convert.gguf.blocks import TYPES, at_four_bits, stored_type
from macft.convert.gguf.header import header
from macft.convert.gguf.layout import GgufLayout, adapted_matrices
from macft.convert.gguf.reading import GgufReader
from macft.convert.request import Request
from macft.convert.weight_check import exact_tensors, is_rounding_of, wrong_update
from macft.errors import listing
from macft.models.architecture import Architecture
from macft.models.rope import make_rope
from macft.models.weights.quantization import Weight, as_float32, dequantize

_VALUES_AT_ONCE = 1 << 24
_FLOAT32_ERROR = 1e-6  # Of adding one, or of an exponential, and undoing it.


def wrong_settings(file: GgufReader, architecture: Architecture) -> list[str]:
    layout = GgufLayout(architecture)
    wanted = header(layout) | {"general.architecture": layout.family.name}
    wrong = [key for key, value in wanted.items() if not _is_same(file.settings.get(key), value)]
    # The rest is worked out from the file as llama.cpp does, and owes nothing to the writer.
    for index, block in enumerate(architecture.blocks):
        if not (attention := block.attention):
            continue
        get, has_window = file.settings.get, bool(attention.window) and "attention.sliding_window" in file.settings
        num_key_value_heads = get("attention.head_count_kv")
        size = get("attention.key_length_swa") if has_window else None
        found = {
            "attention.head_count": get("attention.head_count") == attention.heads,
            "attention.head_count_kv": (
                num_key_value_heads[index] if isinstance(num_key_value_heads, list) else num_key_value_heads
            )
            == attention.num_key_value_heads,
            "attention.key_length": (size or get("attention.key_length")) == attention.head_dim,
            "attention.sliding_window": get("attention.sliding_window") == attention.window
            if has_window
            else get("context_length", math.inf) <= (attention.window or architecture.context),
            "rope": _turns_alike(file, architecture, index, has_window),
        }
        wrong += [key for key, is_right in found.items() if not is_right]
    return list(dict.fromkeys(wrong))


def wrong_tensor(file: GgufReader, request: Request) -> str | None:
    """The first that is missing, is not as it should be, or should not be there."""
    for name, exact in exact_tensors(request):
        kind, shape = stored_type(request, name, exact), file.shape(name)
        if shape is None or math.prod(shape) != math.prod(exact.shape):
            return name
        if kind == TYPES.F32:
            if not np.allclose(file.weight(name, exact.shape), as_float32(exact), _FLOAT32_ERROR, _FLOAT32_ERROR):
                return name
            continue
        count = exact.shape[0]
        is_linear = len(shape) == 2 and not request.is_table(name)  # Its rows may be in another order: read it whole.
        height = count if is_linear else max(1, _VALUES_AT_ONCE // math.prod(shape[1:]))
        parts = (
            (
                file.weight(name, exact.shape, np.arange(count)[rows]),
                _rounded(exact[rows], kind),
                as_float32(exact[rows]),
            )
            for rows in (slice(start, start + height) for start in range(0, count, height))
        )
        if shape != tuple(exact.shape) or not is_rounding_of(parts):
            return name
    return min(file.unread, default=None)


def checked_adapter(request: Request, path: Path) -> Adapter:
    """The adapter in a file, if it is the source's."""
    architecture = request.base.architecture
    file = GgufReader(path, architecture)
    family = GgufLayout(architecture).family.name
    wanted = {"general.architecture": family, "general.type": "adapter", "adapter.type": "lora"}
    wrong_keys = [key for key, value in wanted.items() if file.settings.get(key) != value]
    if wrong_keys:
        raise CheckFailed(f"its adapter's header has the wrong {listing(wrong_keys)}")
    adapter = _read_adapter(file, architecture, request.source.adapter)
    refuse_wrong(wrong_update(request.source.adapter, adapter) or min(file.unread, default=None))
    return adapter


def _read_adapter(file: GgufReader, architecture: Architecture, source: Adapter) -> Adapter:
    """What the file has for the source's layers. A layer whose LoRA it lacks, or cuts otherwise, is left out."""
    tensors, lost = dict[str, np.ndarray](), set[str]()
    for name, module, outputs in adapted_matrices(architecture, source):
        a, b = file.lora(name) or (np.empty(0), np.empty(0))
        whole = tensors.setdefault(f"{module}.{B}", np.zeros_like(source.tensors[f"{module}.{B}"]))
        is_shared = np.array_equal(a, tensors.setdefault(f"{module}.{A}", a))  # By experts' gate and up projections.
        if is_shared and a.shape == source.tensors[f"{module}.{A}"].shape and b.shape == whole[..., outputs, :].shape:
            whole[..., outputs, :] = b
        else:
            lost.add(f"{module}.{A}")
    return Adapter(tensors, {module: 1.0 for module in source.scales if f"{module}.{A}" in tensors.keys() - lost})


def _rounded(weight: Weight, kind: gguf.GGMLQuantizationType) -> np.ndarray:
    if kind == TYPES.MXFP4:
        return as_float32(weight)
    if kind != TYPES.Q4_1:
        return gguf.dequantize(gguf.quantize(as_float32(weight), kind), kind)
    packed = at_four_bits(weight)
    scales, biases = (None if p is None else as_float32(p).astype(np.float16) for p in (packed.scales, packed.biases))
    assert scales is not None
    return dequantize(replace(packed, scales=scales, biases=biases))


def _turns_alike(file: GgufReader, architecture: Architecture, index: int, has_window: bool) -> bool:
    wanted, parameters = architecture.rope(index), architecture.rope_parameters(index)
    if wanted is None:
        return True
    if parameters.get("truncate") is False:  # The user is told of this difference.
        wanted = make_rope(parameters | {"truncate": True}, 2 * len(wanted.frequencies), architecture.context)
    found = file.rope(has_window=has_window)
    return all(
        _is_same(getattr(found, part), getattr(wanted, part), 1e-4)
        for part in ("frequencies", "magnitude", "long_frequencies")
    )


def _is_same(found: object, wanted: object, tolerance: float = 1e-7) -> bool:
    if found is None or not isinstance(wanted, float | np.ndarray):
        return bool(found is wanted or (wanted is not None and found is not None and found == wanted))
    given = np.asarray(found)
    return given.shape == np.shape(wanted) and np.allclose(given, wanted, tolerance, 1e-20)
