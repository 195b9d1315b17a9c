"""`--to hf`: a merged model for transformers, with its tensors named and laid out as the base's are."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from macft.adapters.adapter import Adapter
from macft.adapters.source import Source
from macft.convert.formats.base import Library, ModelFormat, has_config_and_weights
from macft.convert.formats.usage import (
    CHAT_ARGUMENTS,
    IMAGE_FILE,
    IMAGE_QUESTION,
    UsageContext,
    code_block,
    escaped_json,
)
from macft.convert.merging import (
    cast_weight,
    drop_audio_config,
    lacks_classifier_class,
    merged_config,
    merged_tensors,
    merged_tower,
    passthrough_tensor_names,
    write_tokenizer_and_metadata,
)
from macft.convert.request import ExportRequest
from macft.convert.stop_tokens import write_generation_config
from macft.convert.tower import can_read_images
from macft.convert.verification.contents import WrongTensor
from macft.errors import MacftError, is_importable
from macft.files import write_json
from macft.models.outputs import ModelOutput
from macft.models.portable_configs import config_in_both_spellings
from macft.models.vision.processor_files import PROCESSOR_FILES
from macft.models.weights.quantization import Quantized
from macft.models.weights.store import Weights
from macft.models.weights.tensor_files import write_shards
from macft.notices import notice
from macft.tasks.registry import task_for_scoring

MODEL_WEIGHT_FILES = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
"""A regular expression for a model's weights: one file, or shards and their index."""
PROCESSOR_FILE_NAMES = "|".join(map(re.escape, PROCESSOR_FILES))
"""One for the files of a model's processor."""


class HfFormat(ModelFormat):
    """A merged model that `from_pretrained` loads. It has the base's vision and audio parts too."""

    name = "hf"
    library = Library("transformers", hub_name="transformers", backend="torch")
    upload_globs = ("config.json", "generation_config.json", "model*.safetensors*", *PROCESSOR_FILES)
    written_files = rf"{MODEL_WEIGHT_FILES}|(generation_)?config\.json|{PROCESSOR_FILE_NAMES}"

    def can_hold(self, source: Source) -> bool:
        """Tells whether transformers could load this source as a merged model."""
        if lacks_classifier_class(source.model.spec, source.output):
            return False
        return source.model.spec.family.verified or not source.model.weights().is_mlx

    def holds_tower(self, source: Source) -> bool:
        return can_read_images(source)

    def write(self, request: ExportRequest, folder: Path) -> None:
        base = request.base
        config = merged_config(request, config_in_both_spellings(base.spec))
        if base.is_mlx:
            _check_base_from_mlx_lm(base, has_tower=request.has_tower)
        if base.is_mlx and request.has_tower:
            drop_audio_config(config)
        write_shards(folder, base.layout.publish(_tensors(request)), "pt")
        write_json(folder / "config.json", config)
        write_tokenizer_and_metadata(request, folder)
        if request.source.has_lm_head:
            write_generation_config(request.source, folder)

    def read_back(self, request: ExportRequest, folder: Path) -> tuple[Weights, Adapter]:
        weights, adapter = super().read_back(request, folder)
        for name in passthrough_tensor_names(request):
            if name not in weights or weights.stored[name].shape != request.base.stored[name].shape:
                raise WrongTensor(name)
        return weights, adapter

    def why_library_check_is_skipped(self, request: ExportRequest) -> str | None:
        if request.base.is_mlx and request.source.model.spec.is_multimodal and not request.has_tower:
            return "it has only its text part"
        return why_transformers_cannot_load(request.source)

    def recognizes(self, files: Sequence[Path]) -> bool:
        return has_config_and_weights(files, "config.json")

    def usage_snippet(self, context: UsageContext) -> str:
        if context.metadata.output is ModelOutput.POOLED_STATE:
            return sentence_transformers_snippet(context)
        loading = [f"model = {auto_class(context)}.from_pretrained(repo)"]
        return transformers_snippet(context, [], loading)


def _check_base_from_mlx_lm(base: Weights, *, has_tower: bool) -> None:
    """Refuses a base that mlx-lm converted, unless macft knows how to undo the conversion."""
    spec = base.spec
    if not spec.family.verified:
        raise MacftError(
            f"mlx-lm may have changed the values of this {spec.model_type} base, so it cannot go to hf. "
            "Name the original weights with --base MODEL."
        )
    if spec.is_multimodal and not has_tower:
        notice(
            "This base was converted for mlx-lm, so the export has only its text model. "
            "For the other parts too, name the original weights with --base MODEL."
        )


def _tensors(request: ExportRequest) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the merged text model and tower in the export's float type, and then the other parts as they are."""
    for name, weight in chain(merged_tensors(request), merged_tower(request)):
        yield name, cast_weight(name, weight, request.dtype)
    for name in passthrough_tensor_names(request):
        weight = request.base.weight(name)
        if isinstance(weight, Quantized):
            weight = cast_weight(name, weight, request.dtype)
        yield name, weight


def why_transformers_cannot_load(source: Source) -> str | None:
    """Returns the reason, if the check cannot get outputs for this source out of transformers."""
    spec = source.model.spec
    if lacks_classifier_class(spec, source.output):
        return "transformers has no classifier class for it"
    if spec.model_type == "gemma3n" and not is_importable("timm"):
        return "its vision part needs timm"
    return None


def auto_class(context: UsageContext) -> str:
    """Returns the name of the transformers class with which a snippet loads the model."""
    if context.takes_images:
        return "AutoModelForImageTextToText"
    return context.metadata.output.names.auto_model


def transformers_snippet(context: UsageContext, imports: list[str], loading: list[str]) -> str:
    """Returns a snippet that runs a model in transformers. The statements in `loading` must define `model`."""
    if context.takes_images:
        return _image_snippet(context, imports, loading)
    imports = [*imports, f"from transformers import {auto_class(context)}, AutoTokenizer"]
    statements = ["tokenizer = AutoTokenizer.from_pretrained(repo)"]
    if context.metadata.labels:
        statements.append(f"labels = {escaped_json(context.metadata.labels)}")
        running = _classifying_statements(context)
    else:
        running = _generating_statements(context)
    return context.python_snippet(imports, statements + loading + running)


def sentence_transformers_snippet(context: UsageContext) -> str:
    """Returns a snippet that searches with an embedding model or its adapter."""
    statements = [
        "model = SentenceTransformer(repo)",
        'query = model.encode_query("Your query")',
        'passages = model.encode_document(["One passage", "Another passage"])',
        "print(model.similarity(query, passages))",
    ]
    return context.python_snippet(["from sentence_transformers import SentenceTransformer"], statements)


def _image_snippet(context: UsageContext, imports: list[str], loading: list[str]) -> str:
    if not context.metadata.output.has_lm_head:
        # transformers has no classifier for some families, and no usual way to give one an image.
        return code_block("sh", f"hf download {context.repo} --local-dir model\nmacft predict model pictures.csv")
    imports = [*imports, f"from transformers import {auto_class(context)}, AutoProcessor"]
    statements = [
        "processor = AutoProcessor.from_pretrained(repo)",
        *loading,
        f'content = [{{"type": "image", "path": "{IMAGE_FILE}"}}, {{"type": "text", "text": "{IMAGE_QUESTION}"}}]',
        "inputs = processor.apply_chat_template(",
        '    [{"role": "user", "content": content}],',
        '    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",',
        ")",
        'answer = model.generate(**inputs, max_new_tokens=50)[0, inputs["input_ids"].shape[1] :]',
        "print(processor.decode(answer, skip_special_tokens=True))",
    ]
    return context.python_snippet(imports, statements)


def _classifying_statements(context: UsageContext) -> list[str]:
    if not context.metadata.output.is_pooled:
        return [
            'inputs = tokenizer("Your text", return_tensors="pt")',
            "outputs = model(**inputs).logits[0].argmax(-1).tolist()",
            "print([(token, labels[output]) for token, output in zip(inputs.tokens(), outputs)])",
        ]
    activation = task_for_scoring(context.metadata).head_activation
    scores = f"logits.{activation}" if activation else "logits"
    texts = '"Your text", "Its pair"' if context.metadata.has_pairs else '"Your text"'
    return [
        f'logits = model(**tokenizer({texts}, return_tensors="pt")).logits[0]',
        f"print(dict(zip(labels, {scores}.tolist())))",
    ]


def _generating_statements(context: UsageContext) -> list[str]:
    if context.is_chat:
        encoding = f'inputs = tokenizer.apply_chat_template({CHAT_ARGUMENTS}, return_tensors="pt")'
    else:
        encoding = 'inputs = tokenizer("Hello", return_tensors="pt")'
    return [encoding, "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=50)[0]))"]
