"""An adapter as llama.cpp's `--lora` and Ollama's ADAPTER take it."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from macft.convert.gguf_layout import GgufLayout
from macft.convert.gguf_pair import ADAPTER_NAME
from macft.convert.ollama import warn_of_ollama
from macft.convert.request import Request
from macft.files import write_json
from macft.models.adapter import A, Adapter, B
from macft.models.architecture import Architecture
from macft.models.source import about_record
from macft.ownership.records import ABOUT


def write(request: Request, folder: Path, name: str = ADAPTER_NAME) -> None:
    layout = GgufLayout(request.base.architecture)
    warn_of_ollama(layout, has_adapter=True)
    write_json(folder / ABOUT, about_record(request.source.about))
    write_lora(request, layout, folder / name)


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


def adapted_matrices(architecture: Architecture, adapter: Adapter) -> Iterator[tuple[str, str, slice]]:
    """Each one's name, the module whose LoRA applies to it, and its share of that module's outputs."""
    for block in architecture.blocks:
        for path in block.matrices:
            module, outputs = block.adapted_as(path, interleaved=architecture.family.interleaved_experts)
            if f"{block.prefix}.{module}" in adapter.scales:
                yield f"{block.prefix}.{path}.weight", f"{block.prefix}.{module}", outputs
