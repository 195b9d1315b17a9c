"""LoRA on experts as PEFT stores it: all experts' matrices side by side, under the name of their module."""

import numpy as np

from macft.adapters.adapter import A, B, Tensors


def to_peft(tensors: Tensors) -> Tensors:
    stored = {}
    for name, value in tensors.items():
        if len(value.shape) < 3 or not name.endswith((A, B)):
            stored[name] = value
            continue
        part = A if name.endswith(A) else B
        experts, _, projection = name.removesuffix(f".{part}").rpartition(".")
        # PEFT wraps the module once for each parameter, so the down projection's wrapper holds the other's.
        is_inner = projection != "down_proj" and f"{experts}.down_proj.{part}" in tensors
        flat = value.reshape(-1, value.shape[2]) if part == A else value.transpose(1, 2, 0).reshape(value.shape[1], -1)
        stored[f"{experts}{'.base_layer' if is_inner else ''}.{part}"] = flat
    return stored


def from_peft(stored: Tensors, modules: dict[str, int]) -> Tensors:
    """`modules` are the experts' projections that are adapted, each with its number of experts."""
    tensors = dict(stored)
    for module, count in modules.items():
        experts, _, projection = module.rpartition(".")
        is_inner = projection != "down_proj" and f"{experts}.down_proj" in modules
        a, b = (f"{experts}{'.base_layer' if is_inner else ''}.{part}" for part in (A, B))
        if a in stored and b in stored and len(stored[a]) % count == 0 and len(stored[a]) == stored[b].shape[1]:
            tensors[f"{module}.{A}"] = tensors.pop(a).reshape(count, -1, stored[a].shape[1])
            tensors[f"{module}.{B}"] = np.ascontiguousarray(
                tensors.pop(b).reshape(len(stored[b]), -1, count).transpose(2, 0, 1)
            )
    return tensors
