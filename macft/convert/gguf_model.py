"""A whole model for llama.cpp and Ollama: merged, in F16 or Q8_0, or at 4 bits with its adapter beside it."""

import re
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from macft.checksums import file_checksum
from macft.convert.gguf_adapter import write_lora
from macft.convert.gguf_blocks import TYPES, encoded, stored_type
from macft.convert.gguf_header import differences, header, rope_tensors
from macft.convert.gguf_layout import GgufLayout
from macft.convert.gguf_pair import CHECKSUM_KEY, MODEL_NAME, adapter_beside
from macft.convert.gguf_vocabulary import add_vocabulary
from macft.convert.merging import merged_tensors
from macft.convert.modelfile import modelfile
from macft.convert.ollama import modelfile_refusal, warn_of_ollama
from macft.convert.request import Request
from macft.files import write_json
from macft.models.quantization import as_float32
from macft.models.source import about_record
from macft.notices import notice
from macft.ownership.records import ABOUT

_FILE_TYPES = {None: "MOSTLY_F16", 8: "MOSTLY_Q8_0", 4: "MOSTLY_Q4_1"}


def write(request: Request, folder: Path, name: str = MODEL_NAME) -> None:
    layout = GgufLayout(request.base.architecture)
    lora = adapter_beside(folder / name) if request.quantize == 4 and request.source.adapter.scales else None
    if reason := modelfile_refusal(layout):
        notice(reason)
    else:
        warn_of_ollama(layout, has_adapter=bool(lora))
        text = modelfile(request.source, name, lora.name if lora else None)
        (folder / "Modelfile").write_text(text, encoding="utf-8")
    write_json(folder / ABOUT, about_record(request.merged_about))
    # The library spools tensors to a file, and puts them after the header once all their sizes are known.
    writer = gguf.GGUFWriter(folder / name, layout.family.name, use_temp_file=True)
    with (folder / "tensors").open("w+b") as spool:
        writer.temp_file = spool  # type: ignore[assignment]
        try:
            if lora:
                write_lora(request, layout, lora)
                writer.add_string(CHECKSUM_KEY, file_checksum(lora))
            _add_header(writer, request, layout)
            add_vocabulary(writer, request.source)
            for tensor, values, kind in _tensors(request.unmerged if lora else request, layout):
                writer.add_tensor(tensor, np.ascontiguousarray(values), raw_dtype=kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
    (folder / "tensors").unlink()


def _add_header(writer: gguf.GGUFWriter, request: Request, layout: GgufLayout) -> None:
    writer.add_name(_model_name(request))
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[request.quantize]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in header(layout).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{layout.family.name}.{key}", value, kind)
    for difference in differences(layout):
        notice(difference)


def _model_name(request: Request) -> str:
    """llama.cpp drops the spaces after special tokens, as Phi-3's tokenizer does, if this name has Phi-3 in it."""
    name, library = Path(request.source.model.files.plain_name).name, request.source.model.tokenizer.library
    tokens = {token.content: token for token in library.added_tokens_decoder.values()}
    is_phi3s = {"<unk>", "<s>", "</s>", "<|endoftext|>", "<|end|>"} <= tokens.keys() and tokens["<|end|>"].rstrip
    if is_phi3s:
        return name if re.search("phi-?3", name, re.IGNORECASE) else f"{name} (Phi-3)"
    return re.sub("(phi)-?3", r"\1 3", name, flags=re.IGNORECASE)


def _tensors(request: Request, layout: GgufLayout) -> Iterator[tuple[str, np.ndarray, gguf.GGMLQuantizationType]]:
    yield from ((name, values, TYPES.F32) for name, values in rope_tensors(layout).items())
    for name, weight in merged_tensors(request):
        kind, names = stored_type(request, name, weight), layout.names(name)
        values = layout.small(name, as_float32(weight)) if kind == TYPES.F32 else encoded(name, weight, kind)
        values = layout.with_columns_in_order(name, layout.with_rows_in_order(name, values))
        yield from ((stored, part, kind) for stored, part in zip(names, np.split(values, len(names))))
