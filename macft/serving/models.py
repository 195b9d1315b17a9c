"""The models that a server offers: several adapters of one base, and that base."""

import os
from collections.abc import Sequence
from pathlib import Path

from macft.adapters.adapter import Adapter
from macft.adapters.source import AdapterMetadata, Source, open_source
from macft.errors import MacftError
from macft.models.base import open_model
from macft.models.identity import is_same_model

BASE = "base"


def open_sources(names: Sequence[str], base: str | None) -> dict[str, Source]:
    """By id."""
    sources: dict[str, Source] = {}
    for name in names:
        source, model_id = open_source(name, base), Path(os.path.abspath(name)).name  # noqa: PTH100 (it keeps links)
        if model_id in sources or (model_id == BASE and source.is_tuned):
            raise MacftError(
                f"A model's id is its folder's name, and {model_id} is taken. Rename {name}, or link to it."
            )
        _check_same_base(name, source, names[0], next(iter(sources.values()), source))
        sources[model_id] = source
    first = next(iter(sources.values()))
    if not _can_share(first):
        return sources
    if plain := next((source for source in sources.values() if not source.adapter.scales), None):
        return sources | {BASE: plain}
    # With its own tokenizer and chat template, and not those that an adapter was taught.
    model = open_model(first.model.name)
    return sources | {BASE: Source(model, Adapter(), AdapterMetadata(quantize=first.metadata.quantize))}


def _can_share(source: Source) -> bool:
    return not (source.model.tables or source.adapter.whole or source.is_whole_run)


def _check_same_base(name: str, source: Source, first_name: str, first: Source) -> None:
    own, wanted = source.model, first.model
    if source is not first and not (_can_share(source) and _can_share(first)):
        raise MacftError(
            f"{first_name if _can_share(source) else name} changes the base's own weights or its tokens, so it needs a "
            "server of its own."
        )
    is_same = own.name == wanted.name or (
        is_same_model(own.architecture, wanted.architecture) and own.weights().checksum == wanted.weights().checksum
    )
    if not is_same:
        raise MacftError(f"{first_name} and {name} have different base models. Start a second server.")
    if source.bits != first.bits:
        raise MacftError(
            f"{first_name} has quantize={first.bits or 'none'} and {name} has quantize={source.bits or 'none'}, "
            "so they cannot share one base. Start a second server."
        )
    own.weights()  # Refuses a base that is not the one that this adapter was trained on.
