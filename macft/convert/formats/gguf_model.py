"""`--to gguf`: a model for llama.cpp and Ollama. It is merged, unless `--separate-adapter` asks for two files.

The gguf library is slow to import, and every run imports the formats. So the modules that need it are imported late.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import ClassVar

import numpy as np

from macft.adapters.adapter import Adapter
from macft.adapters.metadata import metadata_record
from macft.adapters.source import Source
from macft.convert.formats.base import Destination, Library, ModelFormat
from macft.convert.formats.usage import IMAGE_FILE, IMAGE_QUESTION, UsageContext, code_block, escaped_json
from macft.convert.gguf import embedding_models, file_names, ollama
from macft.convert.gguf.destination import GgufFileDestination
from macft.convert.gguf.file_names import ADAPTER, PROJECTOR, Companion
from macft.convert.quantizing.grid import Grid
from macft.convert.request import ExportOptions, ExportRequest
from macft.convert.tower import without_tower_lora
from macft.convert.verification.contents import CheckFailed
from macft.errors import MacftError
from macft.files import write_json
from macft.models.outputs import ModelOutput
from macft.models.weights.store import Weights
from macft.notices import notice, say
from macft.ownership.records import METADATA

LLAMA_CPP = Library("llama.cpp", hub_name="gguf")


class GgufFormat(ModelFormat):
    """A GGUF model in F16, Q8_0 or Q4_1, with its tokenizer, its chat template, a Modelfile and any projector."""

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
    written_files = r"(model|model-lora|mmproj-model)\.gguf|Modelfile"

    def make_request(self, source: Source, options: ExportOptions) -> ExportRequest:
        check_llama_cpp_can_run(source, is_merged=not options.separate_adapter)
        is_merged_at_four_bits = self.quantizations[options.quantize] == 4 and not options.separate_adapter
        if is_merged_at_four_bits and not source.has_lm_head:
            raise MacftError(
                "Only a language model can be calibrated, and plain rounding to 4 bits would erase much of an "
                "embedding model's tuning. Use --quantize 8, or add --separate-adapter."
            )
        if options.separate_adapter:
            request = _separate_adapter_request(source, options)
        else:
            request = super().make_request(source, replace(options, dtype="float16"))
        return replace(request, file_name=file_names.single_file_name(options.out), has_tower=self.holds_tower(source))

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
            companions=_companions(request),
        )

    def disk_bytes(self, request: ExportRequest) -> int:
        # Each 32 quantized weights share a float16 scale, and in Q4_1 a bias too: at most one more bit for each.
        bits_per_weight = request.bits + 1 if request.bits else 16
        file_bytes = request.source.model.spec.parameters * bits_per_weight / 8
        # The text model's tensors go to a temporary file first.
        return int(2 * file_bytes) + request.tower_parameters * np.dtype(np.float16).itemsize

    def check_model(self, request: ExportRequest) -> None:
        from macft.convert.gguf import writer
        from macft.convert.gguf.layout import GgufLayout
        from macft.convert.gguf.projector_layout import ProjectorLayout

        writer.check_model(request, GgufLayout(request.base.spec))
        if request.has_tower:
            ProjectorLayout(request.base.spec)

    def grids(self, request: ExportRequest) -> dict[str, Grid]:
        from macft.convert.gguf.tensor_types import calibrated_grids

        return calibrated_grids(request)

    def write(self, request: ExportRequest, folder: Path) -> None:
        from macft.convert.gguf import writer
        from macft.convert.gguf.layout import GgufLayout

        layout = GgufLayout(request.base.spec)
        model_path = _model_path(request, folder)
        write_json(folder / METADATA, metadata_record(request.merged_metadata))
        projector_name = None
        if request.has_tower:
            projector_name = _write_projector(request, model_path)
        if request.separate_adapter:
            adapter_path = ADAPTER.beside(model_path)
            notice(f"{model_path.name} alone is the untuned model. Run it with --lora {adapter_path.name}.")
            ollama.say_that_it_takes_no_adapter()
            writer.write_adapter(without_tower_lora(request.source), layout, adapter_path)
            request = request.without_block_changes()
        else:
            ollama.write_modelfile(request.source, layout, model_path, projector_name)
        writer.write_model(request, layout, model_path, _companions(request))
        modules = request.source.metadata.sentence_modules
        if modules:
            say(f"To embed: {_embedding_command(model_path)}")
            embedding_models.say_what_is_left_to_the_client(modules)

    def read_back(self, request: ExportRequest, folder: Path) -> tuple[Weights, Adapter]:
        from macft.convert.gguf import check, projector
        from macft.convert.gguf.reader import GgufReader

        model_path = _model_path(request, folder)
        reader = GgufReader(model_path, request.base.spec)
        check.check_header(reader, request.base.spec)
        check.check_pooling(reader, request.source)
        for companion in _companions(request):
            if not companion.matches(model_path):
                raise CheckFailed(f"its base does not name its {companion.kind}")
        tower = {}
        if request.has_tower:
            tower = projector.read_checked_projector(request, PROJECTOR.beside(model_path))
        adapter = Adapter()
        if request.separate_adapter:
            text_source = replace(request.source, adapter=without_tower_lora(request.source))
            adapter = check.read_checked_adapter(replace(request, source=text_source), ADAPTER.beside(model_path))
            request = request.without_block_changes()
        check.check_tensors(reader, request)
        return reader.as_weights(request.base, tower), adapter

    def merges_lora(self, request: ExportRequest) -> bool:
        return super().merges_lora(request) and not request.separate_adapter

    def precision(self, request: ExportRequest) -> str | int:
        if request.keeps_four_bit_codes:
            return 8  # Only the embedding and the head are rounded, and they get 8 bits.
        return super().precision(request)

    def recognizes(self, files: Sequence[Path]) -> bool:
        return any(file_names.is_gguf(file) for file in files)

    def with_required_files(self, files: Sequence[Path]) -> list[Path]:
        """Adds each model's separate adapter, without which it would be untuned, and its projector."""
        required = set(files)
        for file, companion in product(filter(file_names.is_gguf, files), file_names.COMPANIONS):
            if not companion.is_needed_by(file):
                continue
            path = companion.beside(file)
            if not companion.matches(file):
                raise MacftError(
                    f"{file} is only {companion.model_alone}, and its {companion.kind} {path.name} is gone or has "
                    "changed."
                )
            required.add(path)
            if companion is ADAPTER:
                # An earlier release wrote a Modelfile for such a pair, which Ollama refuses.
                required.discard(file.with_name(ollama.MODELFILE))
        return sorted(required)

    def replaces_earlier_push(self, files: Sequence[Path]) -> bool:
        return not all(file_names.is_gguf(file) for file in files)

    def usage_snippet(self, context: UsageContext) -> str:
        gguf_files = [file for file in context.files if file_names.is_gguf(file)]
        models = [file for file in gguf_files if not file_names.is_adapter(file) and not file_names.is_projector(file)]
        model_path = (models or gguf_files)[0]
        if context.metadata.output is ModelOutput.POOLED_STATE:
            return code_block("sh", f"hf download {context.repo} --local-dir .\n{_embedding_command(model_path)}")
        if PROJECTOR.is_needed_by(model_path):
            command = _image_command(model_path, has_adapter=ADAPTER.is_needed_by(model_path))
            return code_block("sh", f"hf download {context.repo} --local-dir .\n{command}")
        if ADAPTER.is_needed_by(model_path):
            return snippet_with_adapter(context.repo, model_path.name, ADAPTER.beside(model_path).name)
        return code_block("sh", f"llama-cli --hf-repo {context.repo} --hf-file {escaped_json(model_path.name)}")


def check_llama_cpp_can_run(source: Source, *, is_merged: bool) -> None:
    """Refuses a kind of model or of adapter that llama.cpp does not have."""
    modules = source.metadata.sentence_modules
    if modules and source.model.spec.family.is_encoder:
        raise MacftError(
            "GGUF is written for an embedding model that is a decoder, such as Qwen3-Embedding, and this one is an "
            "encoder. Export to hf, or use macft serve."
        )
    if modules:
        embedding_models.check_embedding_model(source, modules)
    elif not source.has_lm_head:
        raise MacftError("GGUF is written for language models, and not for classifiers or encoders. Export to hf.")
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


def _companions(request: ExportRequest) -> list[Companion]:
    is_written = {ADAPTER: request.separate_adapter, PROJECTOR: request.has_tower}
    return [companion for companion in file_names.COMPANIONS if is_written[companion]]


def _write_projector(request: ExportRequest, model_path: Path) -> str:
    """Writes the projector beside the model, says how to run the two, and returns the projector's name."""
    from macft.convert.gguf.projector import write_projector

    path = PROJECTOR.beside(model_path)
    write_projector(request, path)
    say(f"To ask about an image: {_image_command(model_path, has_adapter=request.separate_adapter)}")
    return path.name


def _image_command(model_path: Path, *, has_adapter: bool) -> str:
    """Returns the command that asks a model about an image, with the limits on its size that the projector has."""
    from macft.convert.gguf.projector import token_limit_flags

    projector_path = PROJECTOR.beside(model_path)
    words = ["llama-mtmd-cli", "--model", escaped_json(model_path.name), "--mmproj", escaped_json(projector_path.name)]
    if has_adapter:
        words += ["--lora", escaped_json(ADAPTER.beside(model_path).name)]
    words += token_limit_flags(projector_path)
    return " ".join([*words, f'--jinja --image {IMAGE_FILE} --prompt "{IMAGE_QUESTION}"'])


def _embedding_command(model_path: Path) -> str:
    """Returns the command that serves an embedding model, with its adapter if that is separate."""
    command = f"llama-server --embeddings --model {escaped_json(model_path.name)}"
    if ADAPTER.is_needed_by(model_path):
        command += f" --lora {escaped_json(ADAPTER.beside(model_path).name)}"
    return command


def _model_path(request: ExportRequest, folder: Path) -> Path:
    return folder / (request.file_name or file_names.MODEL_NAME)
