"""`--to gguf-adapter`: an adapter for llama.cpp's `--lora`.

The gguf library is slow to import, and every run imports the formats. So the modules that need it are imported late.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from macft.adapters.adapter import Adapter
from macft.adapters.metadata import metadata_record
from macft.adapters.source import Source
from macft.convert.formats.base import AdapterFormat, Destination
from macft.convert.formats.gguf_model import LLAMA_CPP, check_llama_cpp_can_run, snippet_with_adapter
from macft.convert.formats.usage import UsageContext
from macft.convert.gguf import file_names, ollama
from macft.convert.gguf.destination import GgufFileDestination
from macft.convert.request import ExportOptions, ExportRequest
from macft.convert.tower import adapted_tower_modules
from macft.errors import MacftError
from macft.files import write_json
from macft.models.weights.store import Weights
from macft.ownership.records import METADATA


class GgufAdapterFormat(AdapterFormat):
    """A GGUF LoRA, which runs on any GGUF file of its base."""

    name = "gguf-adapter"
    library = LLAMA_CPP
    upload_globs = ("*.gguf",)
    written_files = r"adapter\.gguf"

    def make_request(self, source: Source, options: ExportOptions) -> ExportRequest:
        check_llama_cpp_can_run(source, is_merged=False)
        if source.metadata.sentence_modules:
            raise MacftError("A GGUF adapter cannot say how an embedding model pools. Use --to gguf.")
        if source.model.embedding_changes:
            raise MacftError("This adapter changes the embedding or the head, which a GGUF base holds. Use --to gguf.")
        if adapted_tower_modules(source):
            raise MacftError("llama.cpp takes no adapter on a vision tower. Use --to gguf, which merges it.")
        request = super().make_request(source, options)
        return replace(request, file_name=file_names.single_file_name(options.out))

    def destination(self, request: ExportRequest, options: ExportOptions) -> Destination:
        if not request.file_name:
            return super().destination(request, options)
        return GgufFileDestination(options.out, options.overwrite, request.protected_paths)

    def write(self, request: ExportRequest, folder: Path) -> None:
        from macft.convert.gguf import writer
        from macft.convert.gguf.layout import GgufLayout

        layout = GgufLayout(request.base.spec)
        ollama.say_that_it_takes_no_adapter()
        write_json(folder / METADATA, metadata_record(request.source.metadata))
        writer.write_adapter(request.source.adapter, layout, _adapter_path(request, folder))

    def read_back(self, request: ExportRequest, folder: Path) -> tuple[Weights, Adapter]:
        from macft.convert.gguf import check

        return request.base, check.read_checked_adapter(request, _adapter_path(request, folder))

    def recognizes(self, files: Sequence[Path]) -> bool:
        gguf_files = [file for file in files if file_names.is_gguf(file)]
        return bool(gguf_files) and all(file_names.is_adapter(file) for file in gguf_files)

    def replaces_earlier_push(self, files: Sequence[Path]) -> bool:
        return not all(file_names.is_gguf(file) for file in files)

    def usage_snippet(self, context: UsageContext) -> str:
        adapter_path = next(file for file in context.files if file_names.is_gguf(file))
        return snippet_with_adapter(context.repo, "BASE_MODEL.gguf", adapter_path.name)


def _adapter_path(request: ExportRequest, folder: Path) -> Path:
    return folder / (request.file_name or file_names.ADAPTER_NAME)
