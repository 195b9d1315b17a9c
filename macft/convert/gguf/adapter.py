"""An adapter as llama.cpp's `--lora` and Ollama's ADAPTER take it."""

from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np

from macft.adapters.adapter import A, Adapter, B
from macft.adapters.source import Source, metadata_record
from macft.convert.format import AdapterFormat, Destination, Library
from macft.convert.gguf import check as gguf_check
from macft.convert.gguf.destination import GgufFile
from macft.convert.gguf.layout import GgufLayout, adapted_matrices
from macft.convert.gguf.ollama import warn_of_ollama
from macft.convert.gguf.pair import ADAPTER_NAME
from macft.convert.request import Request
from macft.errors import MacftError
from macft.files import write_json
from macft.models.weights.store import Weights
from macft.ownership.records import METADATA

LLAMA_CPP = Library("llama.cpp")


class GgufAdapterFormat(AdapterFormat):
    name = "gguf-adapter"
    library = LLAMA_CPP

    def request(self, source: Source, bits: int | None, dtype: str, merge_into: str) -> Request:
        refuse_what_llama_cpp_lacks(source, is_merged=False)
        if source.model.tables:
            raise MacftError("This adapter changes the embedding or the head, which a GGUF base holds. Use --to gguf.")
        return super().request(source, bits, dtype, merge_into)

    def destination(self, request: Request, out: Path, overwrite: bool, inputs: Sequence[Path]) -> Destination:
        if out.suffix.lower() != ".gguf":
            return super().destination(request, out, overwrite, inputs)
        return GgufFile(out, overwrite, inputs, has_modelfile=False, has_adapter=False)

    def write(self, request: Request, folder: Path) -> None:
        layout = GgufLayout(request.base.architecture)
        warn_of_ollama(layout, has_adapter=True)
        write_json(folder / METADATA, metadata_record(request.source.metadata))
        write_lora(request, layout, folder / (request.file_name or ADAPTER_NAME))

    def read_back(self, request: Request, folder: Path) -> tuple[Weights, Adapter]:
        return request.base, gguf_check.checked_adapter(request, folder / (request.file_name or ADAPTER_NAME))


def refuse_what_llama_cpp_lacks(source: Source, *, is_merged: bool) -> None:
    if not source.has_lm_head:
        raise MacftError("GGUF is written for language models, and not for classifiers or encoders.")
    if source.adapter.is_dora and not is_merged:
        raise MacftError("llama.cpp has no DoRA, so it must be merged. Use --to gguf, alone or with --quantize 8.")


def write_lora(request: Request, layout: GgufLayout, path: Path) -> None:
    adapter = request.source.adapter
    # llama.cpp scales every layer by one alpha over the layer's rank. B takes whatever that leaves.
    first = next(iter(adapter.scales))
    alpha = float(np.float32(adapter.scales[first] * adapter.rank(first))) or 1.0
    writer = gguf.GGUFWriter(path, layout.family.name)
    try:
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
        for name, module, outputs in adapted_matrices(layout.architecture, adapter):
            share = np.float32(adapter.scales[module] * adapter.rank(module) / alpha)
            a = layout.with_columns_in_order(name, adapter.tensors[f"{module}.{A}"])
            b = layout.with_rows_in_order(name, adapter.tensors[f"{module}.{B}"][..., outputs, :] * share)
            for stored, part in zip(names := layout.names(name), np.split(b, len(names))):
                writer.add_tensor(f"{stored}.lora_a", np.ascontiguousarray(a))
                writer.add_tensor(f"{stored}.lora_b", np.ascontiguousarray(part))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
