"""Rebuilding the model that a run began with. It serves as "before", as `--untuned` and as the reference model."""

from dataclasses import replace
from pathlib import Path

from macft.adapters.adapter import ROWS, Adapter, B, Tensors
from macft.adapters.methods import with_token_rows
from macft.adapters.run_results import START
from macft.adapters.source import Source, open_base
from macft.errors import MacftError
from macft.files import read_json
from macft.models.base import BaseModel
from macft.models.embedding_changes import EmbeddingChanges
from macft.models.identity import as_recorded
from macft.models.weights.tensor_files import read_tensors
from macft.ownership.records import FILES, RUN, unchanged


def starting_model(source: Source) -> Source:
    """Returns the base with the adapter of `lora.init`, and with any head and any new tokens' rows as they started.

    The result's `model` is the source's own object if only the adapter differs.
    """
    run = source.origin
    if source.metadata.recipe and not source.is_tuned and not run:
        raise MacftError(
            f"{source.model.name} has its tuning merged in, and not the model that it began as. Use its run folder."
        )
    first_values = _stored_first_values(run) if run else {}
    # A new adapter's B is zero, so a run stores one only if it began from `lora.init`.
    has_init = any(name.endswith(B) for name in first_values)
    adapter = source.adapter if has_init else source.adapter.without_block_changes()
    tensors = {name: first_values.get(name, values) for name, values in adapter.tensors.items()}
    adapter = replace(adapter, tensors=tensors)

    if run and not source.has_unmerged_adapter:
        base = _base_of_fully_tuned_model(source, run)
    elif source.model.embedding_changes and not source.adapter.tokens:
        base = source.model if has_init else source.model.as_published
    else:
        return replace(source, adapter=adapter)
    return replace(source, model=_with_starting_rows(source, base, first_values), adapter=adapter)


def _stored_first_values(run: Path) -> Tensors:
    recorded_files = read_json(run / RUN).get(FILES, {})
    if START in recorded_files and not unchanged(run, {START: recorded_files[START]}):
        raise MacftError(f"{run / START} is gone or damaged, so the model that the run began with is not known.")
    if not (run / START).is_file():
        return {}
    return read_tensors(run / START)


def _base_of_fully_tuned_model(source: Source, run: Path) -> BaseModel:
    record = read_json(run / RUN)
    base = open_base(source.model.files.folder, source.base_override, record["settings"])
    return as_recorded(base, record["base"])


def _with_starting_rows(source: Source, base: BaseModel, first_values: Tensors) -> BaseModel:
    """Returns the base with the source's vocabulary size, and with the trained tokens' rows as they started."""
    vocab_size = source.model.spec.vocab_size
    new_tokens = source.metadata.recipe.get("new_tokens", [])
    first_rows = {name: values for name, values in first_values.items() if name.endswith(ROWS)}
    if not first_rows and not new_tokens:
        if vocab_size > base.spec.vocab_size:
            return base.with_embedding_changes(EmbeddingChanges(min_vocab_size=vocab_size))
        return base

    if first_rows:
        adapter = Adapter(first_rows, tokens=_trained_token_ids(source.model, new_tokens))
    else:
        # They are found as training found them, from the pieces that the base's own tokenizer gives.
        as_trained = replace(base, tokenizer_folder=base.files.folder).with_new_tokens(new_tokens, "")
        adapter = with_token_rows(Adapter(), as_trained, source.has_lm_head, as_trained.weights(source.bits))
    with_rows = replace(source, model=base.with_min_vocab_size(vocab_size), adapter=adapter)
    return with_rows.with_token_rows_in_model().model


def _trained_token_ids(model: BaseModel, new_tokens: list[str]) -> tuple[int, ...]:
    if model.embedding_changes:
        return tuple(model.embedding_changes.embed_tokens.rows)
    return tuple(token for token in model.tokenizer.token_ids(new_tokens) if token is not None)
