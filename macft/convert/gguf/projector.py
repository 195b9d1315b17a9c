"""Writing and checking the projector file, from which llama.cpp reads a model's vision tower."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from macft.convert.gguf.projector_layout import ProjectorLayout, ProjectorSettings
from macft.convert.gguf.reader import open_gguf
from macft.convert.gguf.tensor_types import TensorType, encode_matrix
from macft.convert.gguf.writer import add_setting, spooled_writer
from macft.convert.merging import merged_tower
from macft.convert.request import ExportRequest
from macft.convert.verification.contents import CheckFailed, WrongTensor, exact_tower_tensor, is_rounded_from
from macft.data.images.processor import open_processor
from macft.errors import listing
from macft.models.vision.processor_files import with_image_size
from macft.models.weights.quantization import as_float32
from macft.models.weights.tensor_files import ComputedTensor
from macft.notices import notice

_HEADER_TOLERANCE = 1e-6  # A header holds its floats in float32.


def write_projector(request: ExportRequest, path: Path) -> None:
    """Writes the tower with its LoRA merged in. Its matrices are float16, whatever the text model is quantized to."""
    layout = ProjectorLayout(request.base.spec)
    if layout.warning:
        notice(layout.warning)
    with spooled_writer(path, "clip") as writer:
        writer.add_type(gguf.GGUFType.MMPROJ)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        for key, value in _header(request, layout).items():
            add_setting(writer, key, value)
        for name, weight in merged_tower(request):
            for gguf_name, values in layout.tensors(name, as_float32(weight)):
                if layout.is_float16(name, weight.shape):
                    values = encode_matrix(name, values, TensorType.F16)
                writer.add_tensor(gguf_name, np.ascontiguousarray(values))


def read_checked_projector(request: ExportRequest, path: Path) -> dict[str, ComputedTensor]:
    """Compares the file with the source's tower, and returns transformers' tensors at the file's precision."""
    layout = ProjectorLayout(request.base.spec)
    file = open_gguf(path)
    wrong_keys = [key for key, value in _header(request, layout).items() if not _has_setting(file, key, value)]
    if wrong_keys:
        raise CheckFailed(f"its projector's header has the wrong {listing(wrong_keys)}")

    unread = {tensor.name: tensor.data for tensor in file.tensors}
    tower = {}
    for name in request.tower_tensors:
        exact = exact_tower_tensor(request, name)
        dtype = np.dtype(np.float16 if layout.is_float16(name, exact.shape) else np.float32)
        for gguf_name, values in layout.tensors(name, exact):
            if gguf_name not in unread or not is_rounded_from(unread.pop(gguf_name), values, dtype):
                raise WrongTensor(name)
        tower[name] = ComputedTensor(exact.shape, partial(_read_rounded, request, name, dtype))
    if unread:
        raise WrongTensor(min(unread))
    return tower


def token_limit_flags(path: Path) -> list[str]:
    """Returns the flags that give llama.cpp a projector's limits on an image's size, which it may not read itself."""
    fields = {key.removeprefix("clip.vision."): field.contents() for key, field in open_gguf(path).fields.items()}
    if "image_max_pixels" not in fields:
        return []
    merge_size = fields.get("spatial_merge_size") or fields["projector.scale_factor"]
    token_pixels = (fields["patch_size"] * merge_size) ** 2
    min_tokens = max(1, fields["image_min_pixels"] // token_pixels)
    max_tokens = max(1, fields["image_max_pixels"] // token_pixels)
    return ["--image-min-tokens", str(min_tokens), "--image-max-tokens", str(max_tokens)]


def _header(request: ExportRequest, layout: ProjectorLayout) -> ProjectorSettings:
    source = request.source
    assert source.model.spec.vision
    processor = open_processor(source.model)
    settings = with_image_size(processor.settings, source.model.spec.vision, source.metadata.image_size)
    return layout.header(replace(processor, settings=settings).library)


def _has_setting(file: gguf.GGUFReader, key: str, value: object) -> bool:
    if key not in file.fields:
        return False
    stored = file.fields[key].contents()
    if isinstance(value, float | list):
        return np.allclose(stored, value, rtol=_HEADER_TOLERANCE, atol=0)
    return bool(stored == value)


def _read_rounded(request: ExportRequest, name: str, dtype: np.dtype, rows: np.ndarray | None) -> np.ndarray:
    values = as_float32(exact_tower_tensor(request, name).astype(dtype))
    return values if rows is None else values[rows]
