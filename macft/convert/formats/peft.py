"""`--to peft`: an adapter for PEFT, which is also how a run stores its result."""

import re
from collections.abc import Sequence
from pathlib import Path

from macft.adapters.reading import CONFIG, PEFT_WEIGHTS
from macft.adapters.source import Source
from macft.adapters.writing import write_adapter
from macft.convert.formats.base import AdapterFormat, Library
from macft.convert.formats.hf import (
    PROCESSOR_FILE_NAMES,
    auto_class,
    sentence_transformers_snippet,
    transformers_snippet,
    why_transformers_cannot_load,
)
from macft.convert.formats.usage import UsageContext
from macft.convert.request import ExportOptions, ExportRequest
from macft.errors import MacftError
from macft.models.embedding_changes import MatrixChange
from macft.models.outputs import ModelOutput
from macft.models.vision.processor_files import PROCESSOR_FILES
from macft.models.weights.tensor_files import list_tensors

# The tensors in which an adapter holds a complete copy of the embedding or of the output head.
_EMBEDDING_COPY = re.compile(r"\.(lm_head|wte|embed_\w+|\w*embeddings)(\.token_adapter)?(\.base_layer)?\.weight$")


class PeftFormat(AdapterFormat):
    """An adapter that `PeftModel.from_pretrained` loads."""

    name = "peft"
    library = Library("peft", hub_name="peft", backend="torch")
    upload_globs = (CONFIG, PEFT_WEIGHTS, *PROCESSOR_FILES)
    written_files = rf"adapter_model\.safetensors|adapter_config\.json|{PROCESSOR_FILE_NAMES}"

    def make_request(self, source: Source, options: ExportOptions) -> ExportRequest:
        problem = why_peft_would_misread(source)
        if problem:
            raise MacftError(problem)
        return super().make_request(source, options)

    def write(self, request: ExportRequest, folder: Path) -> None:
        dropout = request.source.metadata.recipe.get("lora.dropout", 0.0)
        write_adapter(folder, request.source, dropout)

    def why_library_check_is_skipped(self, request: ExportRequest) -> str | None:
        if request.source.model.spec.stored_bits:
            return "its base is stored quantized; export the base to hf first"
        if request.base.is_mlx:
            return "its base is mlx-lm's; export the base to hf first"
        return why_transformers_cannot_load(request.source)

    def reads_images(self, request: ExportRequest) -> bool:
        return True  # The base has the tower.

    def recognizes(self, files: Sequence[Path]) -> bool:
        names = {file.name for file in files}
        return CONFIG in names and PEFT_WEIGHTS in names

    def usage_snippet(self, context: UsageContext) -> str:
        if context.metadata.output is ModelOutput.POOLED_STATE:
            return sentence_transformers_snippet(context)
        arguments = context.base_arguments()
        if context.metadata.labels:
            arguments += ", num_labels=len(labels), pad_token_id=tokenizer.pad_token_id, ignore_mismatched_sizes=True"
        loading = [
            f"base = {auto_class(context)}.from_pretrained({arguments})",
            *_resizing_statements(context),
            "model = PeftModel.from_pretrained(base, repo)",
        ]
        return transformers_snippet(context, ["from peft import PeftModel"], loading)


def why_peft_would_misread(source: Source) -> str | None:
    """Explains why PEFT would load this adapter as another model, if it would, and names the ways out."""
    if not _would_tie_an_untied_head(source):
        return None
    return (
        f"{source.model.name} stores an lm_head that differs from its embedding, but its config.json says "
        "tie_word_embeddings: true. PEFT goes by the config, so with this adapter's new or trained tokens it "
        "would give the head the embedding's rows. Export to hf, which merges the adapter. Or set "
        "tie_word_embeddings to false in a copy of the base, and name that copy with --base MODEL."
    )


def _would_tie_an_untied_head(source: Source) -> bool:
    """Tells whether loading the adapter in PEFT would tie a head that only the base's config calls tied."""
    changes = source.model.embedding_changes
    if not changes or not source.has_lm_head:
        return False
    # The weights' spec is asked, since before a download the model's own has only the config to go by.
    base_spec = source.model.as_published.weights().spec
    if not base_spec.has_untied_head_despite_config:
        return False
    head = changes.lm_head or MatrixChange()

    # PEFT gives the head the embedding's trained rows, unless the head has a different list of tokens.
    tokens = list(changes.embed_tokens.rows)
    if tokens and list(head.rows) in ([], tokens):
        return True

    # `resize_token_embeddings` ties the two matrices, and only a head in `modules_to_save` is parted again.
    is_resized = source.model.spec.vocab_size != base_spec.vocab_size
    is_in_modules_to_save = head.weight is not None and not head.lora and not head.rows
    return is_resized and not is_in_modules_to_save


def _resizing_statements(context: UsageContext) -> list[str]:
    """Returns the statements, if any, that give the base the adapter's vocabulary size, as PEFT requires."""
    for name, tensor in list_tensors(context.file_named(PEFT_WEIGHTS)).items():
        if _EMBEDDING_COPY.search(name):
            return [f"base.resize_token_embeddings({tensor.shape[0]}, mean_resizing=False)"]

    # PEFT takes either one list of token ids, or a list for each module.
    token_ids = context.adapter_config().get("trainable_token_indices") or []
    if isinstance(token_ids, dict):
        token_ids = [token_id for module_ids in token_ids.values() for token_id in module_ids]
    if not token_ids:
        return []
    return [
        f"size = max({int(max(token_ids)) + 1}, base.get_input_embeddings().num_embeddings)",
        "base.resize_token_embeddings(size, mean_resizing=False)",
    ]
