"""The models that a server offers: several adapters that share one base, and that base."""

import os
from collections.abc import Sequence
from pathlib import Path

from macft.adapters.source import Source, headless_source, open_source
from macft.errors import MacftError
from macft.models.base import open_model
from macft.models.identity import is_same_model
from macft.notices import notice

BASE_ID = "base"


def open_sources(names: Sequence[str], base: str | None) -> dict[str, Source]:
    """Opens the named runs, adapters or models, and returns them by model id. Refuses any that cannot share a base."""
    sources: dict[str, Source] = {}
    first_source = None
    for name in names:
        source = open_source(name, base)
        # Links are not resolved, so that a link can give a model another id.
        model_id = Path(os.path.abspath(name)).name  # noqa: PTH100
        if model_id in sources or (model_id == BASE_ID and source.is_tuned):
            raise MacftError(
                f"A model's id is its folder's name, and {model_id!r} is taken. Rename {name}, or link to it."
            )
        if first_source is None:
            first_source = source
        else:
            _check_can_share_a_base(names[0], first_source, name, source)
        source.model.weights()  # This refuses a base other than the one that the adapter was trained on.
        sources[model_id] = source

    if first_source and _leaves_base_unchanged(first_source):
        try:
            sources[BASE_ID] = _base_source(list(sources.values()))
        except MacftError as error:  # The runs that were tuned on it do not need the modules that are refused.
            notice(f"The base is not served. {error}")
    return sources


def _base_source(sources: list[Source]) -> Source:
    """Returns the base that the sources share. If the user named it, it is that source."""
    for source in sources:
        if not source.adapter.scales:
            return source
    # It is opened anew to get its own tokenizer and chat template, and not those that an adapter was trained with.
    model = open_model(sources[0].model.name)
    return headless_source(model, sources[0].metadata.quantize)


def _leaves_base_unchanged(source: Source) -> bool:
    return not (source.model.embedding_changes or source.adapter.fully_trained or source.is_full_tuning_run)


def _check_can_share_a_base(first_name: str, first: Source, second_name: str, second: Source) -> None:
    for name, source in ((second_name, second), (first_name, first)):
        if not _leaves_base_unchanged(source):
            raise MacftError(f"{name} changes the base model's weights or vocabulary. Start a separate server for it.")
    if not _have_same_base(first, second):
        raise MacftError(f"{first_name} and {second_name} have different base models. Start a server for each.")
    if first.bits != second.bits:
        raise MacftError(
            f"{first_name} has quantize={first.bits or 'none'} and {second_name} has quantize={second.bits or 'none'}, "
            "so they cannot share a base model. Start a server for each."
        )


def _have_same_base(first: Source, second: Source) -> bool:
    if first.model.name == second.model.name:
        return True
    if not is_same_model(second.model.spec, first.model.spec):
        return False
    return second.model.weights().checksum == first.model.weights().checksum
