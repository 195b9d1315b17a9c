"""The model that a run began with. It is "before", `--untuned` and the reference of DPO."""

from dataclasses import replace
from pathlib import Path

from macft.adapters.adapter import ROWS, Adapter, B, Tensors
from macft.adapters.methods import with_token_rows
from macft.adapters.source import START, Source, open_base
from macft.errors import MacftError
from macft.files import read_json
from macft.models.base import BaseModel
from macft.models.embedding_changes import Tables
from macft.models.identity import as_recorded
from macft.models.weights.tensor_files import read_tensors
from macft.ownership.records import FILES, RUN, unchanged


def starting_model(source: Source) -> Source:
    """The base, with the adapter of `lora.init`, and with any head and any new tokens' rows as they started.

    Its `model` is the source's own if only the adapter differs.
    """
    run, adapter = source.origin, source.adapter
    if source.metadata.recipe and not source.is_tuned and not run:
        raise MacftError(
            f"{source.model.name} has its tuning merged in, and not the model that it began as. Use its run folder."
        )
    stored = _stored_start(run) if run else {}
    has_init = any(name.endswith(B) for name in stored)
    start = adapter if has_init else adapter.without_lora()
    start = replace(start, tensors={name: stored.get(name, own) for name, own in start.tensors.items()})
    if run and not source.folder_has_adapter:
        base = _base_of_whole_model(source, run)
    elif source.model.tables and not adapter.tokens:
        base = source.model if has_init else source.model.as_published
    else:
        return replace(source, adapter=start)
    return replace(source, model=_with_starting_rows(source, base, stored), adapter=start)


def _stored_start(run: Path) -> Tensors:
    record = read_json(run / RUN)
    if START in record.get(FILES, {}) and not unchanged(run, {START: record[FILES][START]}):
        raise MacftError(f"{run / START} is gone or damaged, so the model that the run began with is not known.")
    return read_tensors(run / START) if (run / START).is_file() else {}


def _base_of_whole_model(source: Source, run: Path) -> BaseModel:
    record = read_json(run / RUN)
    base = open_base(source.model.files.folder, source.given_base, record["settings"])
    return as_recorded(base, record["base"])


def _with_starting_rows(source: Source, base: BaseModel, stored: Tensors) -> BaseModel:
    size = source.model.architecture.vocab_size
    new_tokens = source.metadata.recipe.get("new_tokens", [])
    rows = {name: values for name, values in stored.items() if name.endswith(ROWS)}
    if not rows and not new_tokens:
        is_short = size > base.architecture.vocab_size
        return base.with_tables(Tables(least_size=size)) if is_short else base
    grown = base.with_tables(replace(base.tables or Tables(), least_size=size))
    if rows:
        tables = source.model.tables
        tokens = tables.embedding.rows if tables else source.model.tokenizer.token_ids(new_tokens)
        start = Adapter(rows, tokens=tuple(token for token in tokens if token is not None))
    else:  # They are found as training found them, from the pieces that the base's own tokenizer gives.
        as_trained = replace(base, tokenizer_folder=base.files.folder).with_new_tokens(new_tokens, "")
        start = with_token_rows(Adapter(), as_trained, source.has_lm_head, as_trained.weights(source.bits))
    return replace(source, model=grown, adapter=start).with_rows_folded().model
