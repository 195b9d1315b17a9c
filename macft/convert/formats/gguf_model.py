"""`--to gguf`: a model for llama.cpp and Ollama. It is merged, unless `--separate-adapter` asks for two files.

The gguf library is slow to import, and every run imports the formats. So the modules that need it are imported late.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from macft.adapters.adapter import Adapter
from macft.adapters.metadata import metadata_record
from macft.adapters.source import Source
from macft.convert.formats.base import Destination, Library, ModelFormat
from macft.convert.formats.usage import UsageContext, code_block, escaped_json
from macft.convert.gguf import file_names, ollama
from macft.convert.gguf.destination import GgufFileDestination
from macft.convert.quantizing.grid import Grid
from macft.convert.request import ExportOptions, ExportRequest
from macft.convert.verification.contents import CheckFailed
from macft.errors import MacftError
from macft.files import write_json
from macft.models.weights.store import Weights
from macft.notices import notice
from macft.ownership.records import METADATA

LLAMA_CPP = Library("llama.cpp", hub_name="gguf")


class GgufFormat(ModelFormat):
    """A GGUF model in F16, Q8_0 or Q4_1, with its tokenizer, its chat template and a Modelfile."""

    name = "gguf"
    library = LLAMA_CPP
    quantizations: ClassVar[Mapping[str, int | None]] = {
        "4": 4,
        "q4_1": 4,
        "8": 8,
        "q8_0": 8,
        "f16": None,
        "none": None,
    }
    separate_adapter_bits = 4
    upload_globs = ("*.gguf", ollama.MODELFILE)
    written_files = r"(model|model-lora)\.gguf|Modelfile"

    def make_request(self, source: Source, options: ExportOptions) -> ExportRequest:
        check_llama_cpp_can_run(source, is_merged=not options.separate_adapter)
        if options.separate_adapter:
            request = _separate_adapter_request(source, options)
        else:
            request = super().make_request(source, replace(options, dtype="float16"))
        return replace(request, file_name=file_names.single_file_name(options.out))

    def quantizes_as_in_training(self, source: Source, bits: int | None) -> bool:
        return bits == 4 and source.bits == 4

    def destination(self, request: ExportRequest, options: ExportOptions) -> Destination:
        if not request.file_name:
            return super().destination(request, options)
        return GgufFileDestination(
            options.out,
            options.overwrite,
            request.protected_paths,
            has_modelfile=not request.separate_adapter,
            has_adapter=request.separate_adapter,
        )

    def disk_bytes(self, request: ExportRequest) -> int:
        # Each 32 quantized weights share a float16 scale, and in Q4_1 a bias too: at most one more bit for each.
        bits_per_weight = request.bits + 1 if request.bits else 16
        file_bytes = request.source.model.spec.parameters * bits_per_weight / 8
        return int(2 * file_bytes)  # The tensors go to a temporary file first.

    def check_model(self, request: ExportRequest) -> None:
        from macft.convert.gguf import writer
        from macft.convert.gguf.layout import GgufLayout

        writer.check_model(request, GgufLayout(request.base.spec))

    def grids(self, request: ExportRequest) -> dict[str, Grid]:
        from macft.convert.gguf.tensor_types import calibrated_grids

        return calibrated_grids(request)

    def write(self, request: ExportRequest, folder: Path) -> None:
        from macft.convert.gguf import writer
        from macft.convert.gguf.layout import GgufLayout

        layout = GgufLayout(request.base.spec)
        model_path = _model_path(request, folder)
        write_json(folder / METADATA, metadata_record(request.merged_metadata))
        adapter_path = None
        if request.separate_adapter:
            adapter_path = file_names.adapter_beside(model_path)
            notice(f"{model_path.name} alone is the untuned model. Run it with --lora {adapter_path.name}.")
            ollama.say_that_it_takes_no_adapter()
            writer.write_adapter(request.source.adapter, layout, adapter_path)
            request = request.without_block_changes()
        else:
            ollama.write_modelfile(request.source, layout, model_path)
        writer.write_model(request, layout, model_path, adapter_path)

    def read_back(self, request: ExportRequest, folder: Path) -> tuple[Weights, Adapter]:
        from macft.convert.gguf import check
        from macft.convert.gguf.reader import GgufReader

        model_path = _model_path(request, folder)
        reader = GgufReader(model_path, request.base.spec)
        check.check_header(reader, request.base.spec)
        adapter = Adapter()
        if request.separate_adapter:
            if not file_names.has_matching_adapter(model_path):
                raise CheckFailed("its base does not name its adapter")
            adapter = check.read_checked_adapter(request, file_names.adapter_beside(model_path))
            request = request.without_block_changes()
        check.check_tensors(reader, request)
        return reader.as_weights(request.base), adapter

    def merges_lora(self, request: ExportRequest) -> bool:
        return super().merges_lora(request) and not request.separate_adapter

    def precision(self, request: ExportRequest) -> str | int:
        if request.keeps_four_bit_codes:
            return 8  # Only the embedding and the head are rounded, and they get 8 bits.
        return super().precision(request)

    def recognizes(self, files: Sequence[Path]) -> bool:
        return any(file_names.is_gguf(file) for file in files)

    def with_required_files(self, files: Sequence[Path]) -> list[Path]:
        """Adds the adapter of each base that has a separate one, and without it would be the untuned model."""
        required = set(files)
        for file in files:
            if file_names.is_gguf(file) and file_names.needs_adapter(file):
                adapter_path = file_names.adapter_beside(file)
                if not file_names.has_matching_adapter(file):
                    raise MacftError(
                        f"{file} is only the base, and its adapter {adapter_path.name} is gone or has changed."
                    )
                required.add(adapter_path)
                # An earlier release wrote a Modelfile for such a pair, which Ollama refuses.
                required.discard(file.with_name(ollama.MODELFILE))
        return sorted(required)

    def replaces_earlier_push(self, files: Sequence[Path]) -> bool:
        return not all(file_names.is_gguf(file) for file in files)

    def usage_snippet(self, context: UsageContext) -> str:
        gguf_files = [file for file in context.files if file_names.is_gguf(file)]
        model_path = next(file for file in gguf_files if not file_names.is_adapter(file))
        if file_names.needs_adapter(model_path):
            return snippet_with_adapter(context.repo, model_path.name, file_names.adapter_beside(model_path).name)
        return code_block("sh", f"llama-cli --hf-repo {context.repo} --hf-file {escaped_json(model_path.name)}")


def check_llama_cpp_can_run(source: Source, *, is_merged: bool) -> None:
    """Refuses a kind of model or of adapter that llama.cpp does not have."""
    if not source.has_lm_head:
        raise MacftError("GGUF is written for language models, and not for classifiers or encoders.")
    if source.adapter.is_dora and not is_merged:
        raise MacftError("llama.cpp has no DoRA, so it must be merged. Use --to gguf, without --separate-adapter.")


def snippet_with_adapter(repo: str, model_name: str, adapter_name: str) -> str:
    """Returns the shell commands that download a repository, and run a model file with an adapter file."""
    download = f"hf download {repo} --local-dir ."
    run = f"llama-cli --model {escaped_json(model_name)} --lora {escaped_json(adapter_name)}"
    return code_block("sh", f"{download}\n{run}")


def _separate_adapter_request(source: Source, options: ExportOptions) -> ExportRequest:
    """Returns a request for the base alone at 4 bits, with the adapter beside it."""
    if not source.adapter.scales:
        raise MacftError("This model has no LoRA to write beside it. Leave out --separate-adapter.")
    if options.merge_into == "original" and source.bits:
        raise MacftError("--merge-into does not apply: with --separate-adapter, nothing is merged.")
    # Nothing is merged here. `merge_into` only selects `request.base`: the weights as trained on, or the originals.
    request = ExportRequest(source, bits=4, dtype="float16", merge_into="dequantized", separate_adapter=True)
    if request.keeps_four_bit_codes:
        return request
    trained_on = f"{source.bits}-bit" if source.bits else "unquantized"
    notice(f"This adapter was trained on {trained_on} weights. Its outputs differ on a base rounded to 4 bits.")
    return replace(request, merge_into="original")


def _model_path(request: ExportRequest, folder: Path) -> Path:
    return folder / (request.file_name or file_names.MODEL_NAME)
