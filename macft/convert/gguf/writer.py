"""Writing a model or an adapter as a GGUF file."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import gguf
import numpy as np

from macft.adapters.adapter import A, Adapter, B
from macft.adapters.source import Source
from macft.checksums import file_checksum
from macft.convert.gguf.embedding_models import pooling_settings
from macft.convert.gguf.file_names import Companion
from macft.convert.gguf.header import differences_from_transformers, header_settings, rope_tensors
from macft.convert.gguf.layout import GgufLayout, adapted_matrices
from macft.convert.gguf.tensor_types import TensorType, choose_tensor_type, encode_matrix
from macft.convert.gguf.vocabulary import add_vocabulary
from macft.convert.merging import merged_tensors
from macft.convert.request import ExportRequest
from macft.models.weights.quantization import as_float32
from macft.notices import notice

_FILE_TYPES_BY_BITS = {
    None: gguf.LlamaFileType.MOSTLY_F16,
    8: gguf.LlamaFileType.MOSTLY_Q8_0,
    4: gguf.LlamaFileType.MOSTLY_Q4_1,
}
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>", "<|end|>"}


def write_model(request: ExportRequest, layout: GgufLayout, path: Path, companions: Sequence[Companion]) -> None:
    """Writes the request's merged text model. Its `companions` must already lie beside it."""
    with spooled_writer(path, layout.family.name) as writer:
        for companion in companions:
            writer.add_string(companion.checksum_key, file_checksum(companion.beside(path)))
        _add_header(writer, request, layout)
        add_vocabulary(writer, request.source)
        for gguf_name, values, tensor_type in _model_tensors(request, layout):
            writer.add_tensor(gguf_name, np.ascontiguousarray(values), raw_dtype=tensor_type)


@contextmanager
def spooled_writer(path: Path, architecture: str) -> Iterator[gguf.GGUFWriter]:
    """Yields a writer that holds no tensor in memory, and writes the file when the block ends."""
    # The library spools the tensors to a file, and copies them behind the header once all their sizes are known.
    # That file lies beside the export, where the free space has been checked.
    spool_path = path.with_name("tensors")
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    with spool_path.open("w+b") as spool, closing(writer):
        writer.temp_file = spool  # type: ignore[assignment]
        yield writer
        _write_to_file(writer)
    spool_path.unlink()


def check_model(request: ExportRequest, layout: GgufLayout) -> None:
    """Refuses a model whose settings, tokenizer or tensors' names GGUF cannot hold, without writing anything."""
    writer = gguf.GGUFWriter(None, layout.family.name)
    _add_header(writer, request, layout)
    add_vocabulary(writer, request.source)
    for block in request.base.spec.blocks:
        for name in block.weights:
            layout.gguf_names(f"{block.prefix}.{name}")


def write_adapter(adapter: Adapter, layout: GgufLayout, path: Path) -> None:
    """Writes an adapter's LoRA in float32."""
    # llama.cpp scales every layer by one alpha over that layer's rank. Any other factor is folded into the layer's B.
    first_module = next(iter(adapter.scales))
    alpha = float(np.float32(_alpha_of(adapter, first_module))) or 1.0

    with closing(gguf.GGUFWriter(path, layout.family.name)) as writer:
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
        for matrix in adapted_matrices(layout.spec, adapter):
            a = adapter.tensors[f"{matrix.module}.{A}"]
            b = adapter.tensors[f"{matrix.module}.{B}"][..., matrix.output_rows, :]
            b = b * np.float32(_alpha_of(adapter, matrix.module) / alpha)
            a = layout.reorder_columns(matrix.name, a)
            b = layout.reorder_rows(matrix.name, b)
            for gguf_name, b_part in _split_rows(b, layout.gguf_names(matrix.name)):
                writer.add_tensor(f"{gguf_name}.lora_a", np.ascontiguousarray(a))
                writer.add_tensor(f"{gguf_name}.lora_b", np.ascontiguousarray(b_part))
        _write_to_file(writer)


def _alpha_of(adapter: Adapter, module: str) -> float:
    return adapter.scales[module] * adapter.rank(module)


def _write_to_file(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def add_setting(writer: gguf.GGUFWriter, key: str, value: object) -> None:
    """Adds a value to the header. The library would write an int as signed, and llama.cpp reads these as unsigned."""
    value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
    writer.add_key_value(key, value, value_type)


def _add_header(writer: gguf.GGUFWriter, request: ExportRequest, layout: GgufLayout) -> None:
    writer.add_name(_model_name(request.source))
    writer.add_file_type(_FILE_TYPES_BY_BITS[request.bits])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    settings = header_settings(layout) | pooling_settings(request.source)
    for key, value in settings.items():
        add_setting(writer, f"{layout.family.name}.{key}", value)
    for difference in differences_from_transformers(layout):
        notice(difference)


def _model_name(source: Source) -> str:
    """Returns the base's name, changed so that it says Phi-3 exactly when the tokenizer behaves as Phi-3's does.

    That tokenizer drops the spaces after special tokens, and llama.cpp decides by the name whether to do so too.
    """
    name = Path(source.model.files.plain_name).name
    added_tokens = {token.content: token for token in source.model.tokenizer.library.added_tokens_decoder.values()}
    strips_like_phi3 = added_tokens.keys() >= _PHI3_TOKENS and added_tokens["<|end|>"].rstrip
    if not strips_like_phi3:
        return re.sub("(phi)-?3", r"\1 3", name, flags=re.IGNORECASE)
    if re.search("phi-?3", name, re.IGNORECASE):
        return name
    return f"{name} (Phi-3)"


def _model_tensors(request: ExportRequest, layout: GgufLayout) -> Iterator[tuple[str, np.ndarray, TensorType]]:
    """Yields each tensor of the file: its name there, its encoded values in llama.cpp's order, and their type."""
    for gguf_name, values in rope_tensors(layout).items():
        yield gguf_name, values, TensorType.F32
    for name, weight in merged_tensors(request):
        tensor_type = choose_tensor_type(request, name, weight)
        gguf_names = layout.gguf_names(name)
        if tensor_type == TensorType.F32:
            values = layout.convert_small_tensor(name, as_float32(weight))
        else:
            values = encode_matrix(name, weight, tensor_type)
        values = layout.reorder_rows(name, values)
        values = layout.reorder_columns(name, values)
        for gguf_name, part in _split_rows(values, gguf_names):
            yield gguf_name, part, tensor_type


def _split_rows(values: np.ndarray, gguf_names: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Gives each of a tensor's names in the file an equal share of its rows."""
    return zip(gguf_names, np.split(values, len(gguf_names)))
