"""A whole model for llama.cpp and Ollama: merged, in F16 or Q8_0, or at 4 bits with its adapter beside it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import gguf
import numpy as np

from macft.adapters.adapter import Adapter
from macft.adapters.source import Source, metadata_record
from macft.checksums import file_checksum
from macft.convert.format import CheckFailed, Destination, ModelFormat, refuse_wrong
from macft.convert.gguf import check as gguf_check
from macft.convert.gguf.adapter import LLAMA_CPP, refuse_what_llama_cpp_lacks, write_lora
from macft.convert.gguf.blocks import TYPES, encoded, stored_type
from macft.convert.gguf.destination import GgufFile
from macft.convert.gguf.header import differences, header, rope_tensors
from macft.convert.gguf.layout import GgufLayout
from macft.convert.gguf.modelfile import modelfile
from macft.convert.gguf.ollama import modelfile_refusal, warn_of_ollama
from macft.convert.gguf.pair import CHECKSUM_KEY, MODEL_NAME, adapter_beside, has_own_adapter
from macft.convert.gguf.reading import GgufReader
from macft.convert.gguf.vocabulary import add_vocabulary
from macft.convert.merging import merged_tensors
from macft.convert.request import Request
from macft.errors import MacftError, listing
from macft.files import write_json
from macft.models.weights.quantization import as_float32
from macft.models.weights.store import Weights
from macft.notices import notice
from macft.ownership.records import METADATA

_FILE_TYPES = {None: "MOSTLY_F16", 8: "MOSTLY_Q8_0", 4: "MOSTLY_Q4_1"}


class GgufFormat(ModelFormat):
    name = "gguf"
    library = LLAMA_CPP
    quantizations: ClassVar[Mapping[str, int]] = {"4": 4, "q4_1": 4, "8": 8, "q8_0": 8, "f16": 0}

    def request(self, source: Source, bits: int | None, dtype: str, merge_into: str) -> Request:
        refuse_what_llama_cpp_lacks(source, is_merged=bits != 4)
        if bits == 4:
            return _unmerged_request(source, merge_into)
        return super().request(source, bits, "float16", merge_into)

    def destination(self, request: Request, out: Path, overwrite: bool, inputs: Sequence[Path]) -> Destination:
        if out.suffix.lower() != ".gguf":
            return super().destination(request, out, overwrite, inputs)
        return GgufFile(out, overwrite, inputs, has_modelfile=True, has_adapter=_has_adapter_beside(request))

    def disk_bytes(self, request: Request) -> int:
        """Twice the file, since its tensors are spooled first."""
        bytes_per_weight = (request.quantize + 1) / 8 if request.quantize else 2
        return int(2 * request.source.model.architecture.parameters * bytes_per_weight)

    def write(self, request: Request, folder: Path) -> None:
        layout = GgufLayout(request.base.architecture)
        name = request.file_name or MODEL_NAME
        lora = adapter_beside(folder / name) if _has_adapter_beside(request) else None
        if reason := modelfile_refusal(layout):
            notice(reason)
        else:
            warn_of_ollama(layout, has_adapter=bool(lora))
            text = modelfile(request.source, name, lora.name if lora else None)
            (folder / "Modelfile").write_text(text, encoding="utf-8")
        write_json(folder / METADATA, metadata_record(request.merged_metadata))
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

    def read_back(self, request: Request, folder: Path) -> tuple[Weights, Adapter]:
        path = folder / (request.file_name or MODEL_NAME)
        file = GgufReader(path, request.base.architecture)
        wrong_keys = gguf_check.wrong_settings(file, request.base.architecture)
        if wrong_keys:
            raise CheckFailed(f"its header has the wrong {listing(wrong_keys)}")
        adapter = Adapter()
        if _has_adapter_beside(request):
            _check_adapter_is_named(path)
            adapter = gguf_check.checked_adapter(request, adapter_beside(path))
            request = request.unmerged
        refuse_wrong(gguf_check.wrong_tensor(file, request))
        return file.as_weights(request.base), adapter

    def merges_lora(self, request: Request) -> bool:
        return super().merges_lora(request) and not _has_adapter_beside(request)

    def rounding(self, request: Request) -> str | int:
        """Where the base keeps its own codes, only the embedding and the head are rounded, to 8 bits."""
        return 8 if request.keeps_codes else super().rounding(request)


def _has_adapter_beside(request: Request) -> bool:
    return request.quantize == 4 and bool(request.source.adapter.scales)


def _unmerged_request(source: Source, merge_into: str) -> Request:
    """Rounding to 4 bits after a merge would take much of the tuning away, so the adapter goes beside the base."""
    request = Request(source, 4, "float16", "dequantized")
    if merge_into == "original" and source.bits:
        raise MacftError("--merge-into does not apply: a 4-bit GGUF export has its adapter beside it, unmerged.")
    if request.keeps_codes:
        return request
    if source.adapter.scales:
        trained_on = f"{source.bits}-bit" if source.bits else "unquantized"
        notice(f"This adapter was trained on {trained_on} weights. Its outputs differ on a base rounded to 4 bits.")
    return Request(source, 4, "float16", "original")


def _check_adapter_is_named(base: Path) -> None:
    modelfile_path = base.parent / "Modelfile"
    line = f"ADAPTER ./{adapter_beside(base).name}"
    lacks_line = modelfile_path.exists() and line not in modelfile_path.read_text("utf-8").split("\n")
    if lacks_line or not has_own_adapter(base):
        raise CheckFailed("its base or its Modelfile does not name its adapter")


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
