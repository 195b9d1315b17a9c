"""LoRA on experts as PEFT stores it: all experts' matrices side by side, under the name of their module.

| Matrix | In macft                       | In PEFT                       |
| A      | (num_experts, rank, inputs)    | (num_experts * rank, inputs)  |
| B      | (num_experts, outputs, rank)   | (outputs, rank * num_experts) |
"""

from collections.abc import Container

import numpy as np

from macft.adapters.adapter import A, B, Tensors


def to_peft(tensors: Tensors) -> Tensors:
    """Returns the tensors with the experts' matrices in PEFT's form. All others pass through."""
    modules = {name.removesuffix(f".{A}") for name in tensors if name.endswith(A)}
    stored = {}
    for name, values in tensors.items():
        is_stacked = len(values.shape) == 3
        if is_stacked and name.endswith(A):
            wrapper = _wrapper(name.removesuffix(f".{A}"), modules)
            _, _, inputs = values.shape
            stored[f"{wrapper}.{A}"] = values.reshape(-1, inputs)
        elif is_stacked and name.endswith(B):
            wrapper = _wrapper(name.removesuffix(f".{B}"), modules)
            _, outputs, _ = values.shape
            stored[f"{wrapper}.{B}"] = values.transpose(1, 2, 0).reshape(outputs, -1)
        else:
            stored[name] = values
    return stored


def from_peft(stored: Tensors, expert_counts: dict[str, int]) -> Tensors:
    """Undoes `to_peft`. `expert_counts` has each adapted projection's number of experts.

    Matrices that do not fit are left as they are, for the caller's checks to refuse.
    """
    tensors = dict(stored)
    for module, num_experts in expert_counts.items():
        wrapper = _wrapper(module, expert_counts)
        lora_a = stored.get(f"{wrapper}.{A}")
        lora_b = stored.get(f"{wrapper}.{B}")
        if lora_a is None or lora_b is None:
            continue
        if len(lora_a) % num_experts != 0 or len(lora_a) != lora_b.shape[1]:
            continue
        del tensors[f"{wrapper}.{A}"]
        del tensors[f"{wrapper}.{B}"]
        tensors[f"{module}.{A}"] = lora_a.reshape(num_experts, -1, lora_a.shape[1])
        by_expert = lora_b.reshape(len(lora_b), -1, num_experts).transpose(2, 0, 1)
        tensors[f"{module}.{B}"] = np.ascontiguousarray(by_expert)
    return tensors


def _wrapper(module: str, adapted_modules: Container[str]) -> str:
    """Returns the name of PEFT's wrapper for one projection of the experts."""
    # PEFT wraps the experts' module once for each parameter, so the down projection's wrapper holds the other's.
    experts, _, projection = module.rpartition(".")
    if projection != "down_proj" and f"{experts}.down_proj" in adapted_modules:
        return f"{experts}.base_layer"
    return experts
