"""A PEFT adapter."""

from pathlib import Path

from macft.adapters.writing import write_adapter
from macft.convert.format import AdapterFormat, Library
from macft.convert.hf import why_transformers_cannot_load
from macft.convert.request import Request


class PeftFormat(AdapterFormat):
    name = "peft"
    library = Library("peft", "torch")

    def write(self, request: Request, folder: Path) -> None:
        write_adapter(folder, request.source, request.source.metadata.recipe.get("lora.dropout", 0.0))

    def why_library_cannot_load(self, request: Request) -> str | None:
        if request.source.model.architecture.stored_bits:
            return "its base is stored quantized; export the base to hf first"
        if request.base.is_mlx:
            return "its base is mlx-lm's; export the base to hf first"
        return why_transformers_cannot_load(request.source)
