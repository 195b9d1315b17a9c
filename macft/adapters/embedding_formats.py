"""Changes to `embed_tokens` and `lm_head`, as PEFT and mlx-lm store them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from macft.adapters.adapter import ROWS, A, B, Tensors
from macft.errors import MacftError
from macft.json_types import JsonObject
from macft.models.embedding_changes import EmbeddingChanges, LowRank, MatrixChange
from macft.models.spec import LM_HEAD, ModelSpec

_EMBEDDING_A = "lora_embedding_A"
_EMBEDDING_B = "lora_embedding_B"
# PEFT's wrappers for LoRA and for trained tokens may save the matrix that they wrap. If the model is tied, that
# matrix is the head too.
_WRAPPED_BY_LORA = "base_layer.weight"
_WRAPPED_BY_TOKENS = "token_adapter.base_layer.weight"
# The first of these that is there is in use. After a resize, PEFT saves both sides of a `modules_to_save` wrapper.
_WEIGHT_NAMES = (_WRAPPED_BY_LORA, _WRAPPED_BY_TOKENS, "modules_to_save.weight", "weight", "original_module.weight")
# An adapter may grow the vocabulary by this factor. A token id past that is taken for damage.
_MAX_VOCAB_GROWTH = 2

ScaleOf = Callable[[str, int], float]
"""Gives the scale of a module's LoRA, from its name and its rank."""


def take_from_peft(
    tensors: Tensors, adapter_config: JsonObject, spec: ModelSpec, scale_of: ScaleOf
) -> EmbeddingChanges | None:
    """Removes the embedding's and the head's tensors from a PEFT adapter's, and returns the changes that they make."""
    token_indices = adapter_config.get("trainable_token_indices") or {}
    if not isinstance(token_indices, dict):
        token_indices = {spec.embed_tokens: token_indices}
    embedding = _take_peft_change(tensors, spec.embed_tokens, token_indices, spec, scale_of)
    head = _take_peft_change(tensors, LM_HEAD, token_indices, spec, scale_of)
    if not embedding and not head:
        return None
    if not spec.tie_word_embeddings:
        return EmbeddingChanges(embedding or MatrixChange(), head)

    saved_modules = tuple(adapter_config.get("modules_to_save") or ())
    is_copied = spec.embed_tokens.endswith(saved_modules) or LM_HEAD.endswith(saved_modules)
    return _changes_to_tied_model(embedding or MatrixChange(), head or MatrixChange(), is_copied)


def _take_peft_change(
    tensors: Tensors, module: str, token_indices: Mapping[str, list[int]], spec: ModelSpec, scale_of: ScaleOf
) -> MatrixChange | None:
    change = MatrixChange()
    weights = [tensors.pop(f"{module}.{name}") for name in _WEIGHT_NAMES if f"{module}.{name}" in tensors]
    if weights:
        change = replace(change, weight=weights[0])

    lora = _take_peft_lora(tensors, module)
    if lora:
        change = replace(change, lora=lora, scale=scale_of(module, lora.rank))

    rows = tensors.pop(f"{module}.{ROWS}", None)
    if rows is not None:
        tokens = next((ids for name, ids in token_indices.items() if module.endswith(name)), None)
        repeats_the_embedding = tokens is None and spec.tie_word_embeddings
        if not repeats_the_embedding:
            tokens = tokens or []
            if len(tokens) != len(rows):
                raise MacftError(f"The adapter's trainable_token_indices do not match its rows for {module}.")
            change = replace(change, rows=dict(zip(tokens, rows)))

    if weights or lora or change.rows:
        return change
    return None


def _take_peft_lora(tensors: Tensors, module: str) -> LowRank | None:
    if module == LM_HEAD:
        left_name = f"{module}.{B}"
        right_name = f"{module}.{A}"
    else:
        left_name = f"{module}.{_EMBEDDING_A}"
        right_name = f"{module}.{_EMBEDDING_B}"
    if left_name not in tensors or right_name not in tensors:
        return None
    left = tensors.pop(left_name)
    right = tensors.pop(right_name)
    if module == LM_HEAD:
        return LowRank(left, right)
    return LowRank(left.T, right.T)


def _changes_to_tied_model(embedding: MatrixChange, head: MatrixChange, is_copied: bool) -> EmbeddingChanges:
    """Works out what the two modules see of each other's changes, where the base has one matrix for both.

    They share trained rows and a wrapped matrix. LoRA, a copy in `modules_to_save` (`is_copied`), and rows that were
    trained apart change only their own module, and so untie the two.
    """

    def with_shared_changes(change: MatrixChange, other: MatrixChange) -> MatrixChange:
        if change.weight is None and not is_copied:
            change = replace(change, weight=other.weight)
        return replace(change, rows=change.rows or other.rows)

    changed_embedding = with_shared_changes(embedding, head)
    changed_head = with_shared_changes(head, embedding)
    if is_copied or embedding.lora or head.lora or _rows_differ(embedding, head):
        return EmbeddingChanges(changed_embedding, changed_head)
    return EmbeddingChanges(changed_embedding)


def _rows_differ(first: MatrixChange, second: MatrixChange) -> bool:
    """Tells whether both have a row for some token, with different values."""
    common_tokens = first.rows.keys() & second.rows.keys()
    return any(not np.array_equal(first.rows[token], second.rows[token]) for token in common_tokens)


def take_from_mlx(tensors: Tensors, spec: ModelSpec, scale: float) -> EmbeddingChanges | None:
    """Does what `take_from_peft` does, for an mlx-lm adapter whose matrices have been transposed as a linear layer's.

    In mlx-lm, a tied head shares the embedding's LoRA.
    """

    def take(module: str) -> MatrixChange | None:
        lora_a = tensors.pop(f"{module}.{A}", None)
        lora_b = tensors.pop(f"{module}.{B}", None)
        weight = tensors.pop(f"{module}.weight", None)
        if lora_a is None or lora_b is None:
            return None if weight is None else MatrixChange(weight)
        if module == LM_HEAD:
            return MatrixChange(weight, LowRank(lora_b, lora_a), scale)
        return MatrixChange(weight, LowRank(lora_a.T, lora_b.T), scale)

    embedding = take(spec.embed_tokens)
    head = take(LM_HEAD)
    if not embedding and not head:
        return None
    return EmbeddingChanges(embedding or MatrixChange(), head)


def find_problem(changes: EmbeddingChanges, spec: ModelSpec) -> str | None:
    """Says what is wrong with the changes for this base, as the end of a sentence, or returns None if they fit."""
    for change in changes.matrix_changes:
        of_hidden_width = list(change.rows.values())
        if change.weight is not None:
            of_hidden_width.append(change.weight)
        all_arrays = of_hidden_width.copy()
        if change.lora:
            of_hidden_width.append(change.lora.right)
            all_arrays += change.lora

        if any(values.shape[-1] != spec.hidden_size for values in of_hidden_width):
            return "has another width. It was made for another base model"
        if not all(np.isfinite(values).all() for values in all_arrays):
            return "holds NaN or infinity"
        if change.lora and change.lora.left.shape[1] != change.lora.rank:
            return "has matrices that do not fit. It was made for another base model"
        if change.min_vocab_size > _MAX_VOCAB_GROWTH * spec.vocab_size or any(token < 0 for token in change.rows):
            return "is for tokens far outside the vocabulary"
    return None


@dataclass
class PeftEmbeddings:
    """What PEFT's files hold for the changes to the embedding and the head."""

    tensors: Tensors = field(default_factory=dict)
    ranks: dict[str, int] = field(default_factory=dict)
    """The rank of each module that has LoRA."""
    scales: dict[str, float] = field(default_factory=dict)
    """The scale of each module that has LoRA."""
    trainable_token_indices: dict[str, list[int]] = field(default_factory=dict)
    modules_to_save: list[str] = field(default_factory=list)


def to_peft(changes: EmbeddingChanges, base: ModelSpec) -> PeftEmbeddings:
    """Returns the tensors and the settings from which PEFT makes these changes to the base."""
    is_tied = base.tie_word_embeddings
    head = changes.lm_head or MatrixChange()
    if is_tied and not changes.lm_head:
        # In PEFT, a tied head does not see the embedding's LoRA, so it gets a copy.
        head = MatrixChange(lora=changes.embed_tokens.lora, scale=changes.embed_tokens.scale)
    if is_tied and not _rows_differ(changes.embed_tokens, head):
        head = replace(head, rows={})  # PEFT gives a tied head the embedding's rows.
    stays_tied = is_tied and not changes.lm_head

    stored = PeftEmbeddings()
    _add_change(stored, base.embed_tokens, changes.embed_tokens, stays_tied)
    _add_change(stored, LM_HEAD, head, stays_tied)
    return stored


def _add_change(stored: PeftEmbeddings, module: str, change: MatrixChange, stays_tied: bool) -> None:
    short_name = module.rpartition(".")[2]
    if change.lora:
        if module == LM_HEAD:
            matrices = {B: change.lora.left, A: change.lora.right}
        else:
            matrices = {_EMBEDDING_A: change.lora.left.T, _EMBEDDING_B: change.lora.right.T}
        for part, values in matrices.items():
            stored.tensors[f"{module}.{part}"] = np.ascontiguousarray(values)
        stored.ranks[module] = change.lora.rank
        stored.scales[module] = change.scale

    if change.rows:
        stored.tensors[f"{module}.{ROWS}"] = np.stack(list(change.rows.values()))
        stored.trainable_token_indices[short_name] = list(change.rows)

    if change.weight is None:
        return
    if change.lora:
        stored.tensors[f"{module}.{_WRAPPED_BY_LORA}"] = change.weight
    elif change.rows:
        stored.tensors[f"{module}.{_WRAPPED_BY_TOKENS}"] = change.weight
    else:
        stored.tensors[f"{module}.weight"] = change.weight
        if not stays_tied:  # PEFT copies a module in `modules_to_save`, which would untie it.
            stored.modules_to_save.append(short_name)
