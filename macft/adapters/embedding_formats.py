"""Changes to the embedding and the output head, as PEFT and mlx-lm store them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from macft.adapters.adapter import ROWS, A, B, Tensors
from macft.errors import MacftError
from macft.models.architecture import Architecture
from macft.models.embedding_changes import LM_HEAD, TableChange, Tables

_EMBEDDING_A, _EMBEDDING_B = "lora_embedding_A", "lora_embedding_B"
# A copy of the table that a wrapper holds. If the model is tied, it is the head too.
_HELD = ("base_layer.weight", "token_adapter.base_layer.weight")
# The first that is there is in use. After a resize, PEFT saves both sides of a `modules_to_save` wrapper.
_TABLE_NAMES = (*_HELD, "modules_to_save.weight", "weight", "original_module.weight")


def take_from_peft(
    tensors: Tensors, config: dict[str, Any], architecture: Architecture, scale_of: Callable[[str, int], float]
) -> Tables | None:
    """Removes them from `tensors`."""
    indices = config.get("trainable_token_indices") or {}
    indices = indices if isinstance(indices, dict) else {architecture.embedding: indices}
    saved = tuple(config.get("modules_to_save") or ())

    def take(module: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        tables = [tensors.pop(f"{module}.{name}") for name in _TABLE_NAMES if f"{module}.{name}" in tensors]
        found |= {"table": tables[0]} if tables else {}
        names = [f"{module}.{part}" for part in ((B, A) if module == LM_HEAD else (_EMBEDDING_A, _EMBEDDING_B))]
        if all(name in tensors for name in names):
            left, right = (tensors.pop(name) if module == LM_HEAD else tensors.pop(name).T for name in names)
            found |= {"lora": (left, right), "scale": scale_of(module, len(right))}
        if f"{module}.{ROWS}" in tensors:
            rows = tensors.pop(f"{module}.{ROWS}")
            tokens = next((own for name, own in indices.items() if module.endswith(name)), None)
            if tokens is not None or not architecture.tied:  # A tied head repeats the embedding's.
                if len(tokens or ()) != len(rows):
                    raise MacftError(f"The adapter's trainable_token_indices do not match its rows for {module}.")
                found["rows"] = dict(zip(tokens or (), rows))
        return found

    embedding, head = take(architecture.embedding), take(LM_HEAD)
    if not embedding and not head:
        return None
    if not architecture.tied:
        return Tables(TableChange(**embedding), TableChange(**head) if head else None)
    # LoRA, and a saved copy, change only their own use of a tied table.
    is_copied = bool(saved) and (architecture.embedding.endswith(saved) or LM_HEAD.endswith(saved))
    shared = {
        key: value for key, value in (head | embedding).items() if key == "rows" or (key == "table" and not is_copied)
    }
    is_tied = not is_copied and "lora" not in embedding | head
    return Tables(TableChange(**shared | embedding), None if is_tied else TableChange(**shared | head))


def take_from_mlx(tensors: Tensors, architecture: Architecture, scale: float) -> Tables | None:
    """Its matrices have been transposed, as for a linear layer. There, a tied head shares the embedding's LoRA."""

    def take(module: str) -> TableChange | None:
        a, b, table = (tensors.pop(f"{module}.{part}", None) for part in (A, B, "weight"))
        if a is None or b is None:
            return None if table is None else TableChange(table)
        return TableChange(table, (b, a) if module == LM_HEAD else (a.T, b.T), scale)

    embedding, head = take(architecture.embedding), take(LM_HEAD)
    return Tables(embedding or TableChange(), head) if embedding or head else None


def check_tables(tables: Tables, architecture: Architecture) -> str | None:
    """What is wrong with them."""
    for change in filter(None, (tables.embedding, tables.head)):
        wide = [values for values in (change.table, change.lora and change.lora[1]) if values is not None]
        wide += change.rows.values()
        if any(values.shape[-1] != architecture.hidden_size for values in wide):
            return "has another width. It was made for another base model"
        if not all(np.isfinite(values).all() for values in (*wide, *(change.lora or ()))):
            return "holds NaN or infinity"
        if change.lora and change.lora[0].shape[1] != len(change.lora[1]):
            return "has matrices that do not fit. It was made for another base model"
        if change.size > 2 * architecture.vocab_size or any(token < 0 for token in change.rows):
            return "is for tokens far outside the vocabulary"
    return None


def to_peft(tables: Tables, base: Architecture) -> tuple[Tensors, dict[str, tuple[int, float]], dict[str, Any]]:
    """The tensors, the rank and scale of each module with LoRA, and keys for the config."""
    tensors: Tensors = {}
    adapted, indices, saved = {}, {}, []
    head = tables.head or (TableChange(lora=tables.embedding.lora, scale=tables.embedding.scale) if base.tied else None)
    for module, change in ((base.embedding, tables.embedding), (LM_HEAD, head or TableChange())):
        if change.lora:
            left, right = change.lora
            parts = {B: left, A: right} if module == LM_HEAD else {_EMBEDDING_A: left.T, _EMBEDDING_B: right.T}
            tensors |= {f"{module}.{part}": np.ascontiguousarray(values) for part, values in parts.items()}
            adapted[module] = len(right), change.scale
        if change.rows and not (module == LM_HEAD and base.tied):
            tensors[f"{module}.{ROWS}"] = np.stack(list(change.rows.values()))
            indices[module.rpartition(".")[2]] = list(change.rows)
        if change.table is not None:
            is_held = change.lora or f"{module}.{ROWS}" in tensors
            tensors[f"{module}.{_HELD[not change.lora] if is_held else 'weight'}"] = change.table
            saved += [module.rpartition(".")[2]] * bool(not is_held and (tables.head or not base.tied))
    return tensors, adapted, ({"trainable_token_indices": indices} if indices else {}) | {"modules_to_save": saved}
