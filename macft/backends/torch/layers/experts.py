"""The experts of a mixture-of-experts block, frozen and with an optional LoRA update."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from macft.backends.torch.forward_context import ForwardContext
from macft.backends.torch.kernels.quantized_matmul import ExpertMatmul, FrozenMatrix
from macft.backends.torch.layers.lora import LoraLayer
from macft.backends.torch.padded_rows import gather


class LibraryExperts(Protocol):
    """What macft reads of a module that follows transformers' interface for experts."""

    has_gate: bool
    is_transposed: bool
    down_proj: Tensor
    act_fn: Callable[[Tensor], Tensor]

    def _apply_gate(self, gate_and_up: Tensor) -> Tensor: ...


class LoraExpertLinear(LoraLayer):
    """One projection of all the experts. Each of its tensors has the experts as an extra first axis."""

    def forward(self, x: Tensor, experts: Tensor, counts: list[int]) -> Tensor:
        """Maps `x`, (rows, in_features), to (rows, out_features).

        The rows are sorted by their `experts`, (rows,), and `counts` says how many each expert has.
        """

        def get_matrices() -> FrozenMatrix:
            if self.is_streamed:
                self.context.need_experts([expert for expert, count in enumerate(counts) if count])
            return self.frozen

        if self.weight.requires_grad:  # In full fine-tuning.
            by_expert = zip(x.split(counts), self.weight)
            y = torch.cat([rows @ weight.to(x.dtype).T for rows, weight in by_expert if len(rows)])
        else:
            y = ExpertMatmul.apply(x, get_matrices, counts)
        if self.lora_a is not None and self.lora_b is not None:
            y = y + self._lora_update(x, counts, self.lora_a, self.lora_b[:, self.lora_outputs])
        if self.bias is not None:
            y = y + self.bias[experts]
        return y

    def _lora_update(self, x: Tensor, counts: list[int], lora_a: Tensor, lora_b: Tensor) -> Tensor:
        """`lora_a` is (experts, rank, in_features), and `lora_b` is (experts, out_features, rank)."""
        updates = []
        for rows, expert_a, expert_b in zip(x.split(counts), lora_a.to(x.dtype), lora_b.to(x.dtype)):
            if len(rows):
                low_rank = rows @ expert_a.T * self.scale
                updates.append(low_rank @ expert_b.T)
        return torch.cat(updates)


class LoraExperts(nn.Module):
    """Takes the place of transformers' experts, and keeps their activation. Its projections are added afterwards."""

    gate_proj: LoraExpertLinear
    up_proj: LoraExpertLinear
    down_proj: LoraExpertLinear
    skips_unread_tokens = False

    def __init__(self, original: LibraryExperts, context: ForwardContext) -> None:
        super().__init__()
        self.context = context
        self.num_experts = len(original.down_proj)
        self.has_gate = original.has_gate
        self.is_interleaved = not getattr(original, "is_concatenated", True)
        """Whether the activation expects the gate's and the up-projection's features to alternate."""
        self.activation = original._apply_gate if original.has_gate else original.act_fn

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Maps `hidden_states`, (tokens, hidden_size), to the same shape. The other two are (tokens, top_k)."""
        return self.context.tokenwise(self, self._mix, hidden_states, top_k_index, top_k_weights)

    def _mix(self, _dropout_keys: Tensor | None, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        # Each token is repeated for each of its experts, and the rows are sorted so that an expert's lie together.
        top_k = top_k_index.shape[1]
        experts, order = top_k_index.flatten().sort(stable=True)
        counts = torch.bincount(experts, minlength=self.num_experts).tolist()
        rows = gather(x, order // top_k)

        inner = self.up_proj(rows, experts, counts)
        if self.has_gate:
            stack_axis = 2 if self.is_interleaved else 1
            inner = torch.stack([self.gate_proj(rows, experts, counts), inner], stack_axis).flatten(1)
        y = self.down_proj(self.activation(inner), experts, counts)

        y = y.index_select(0, order.argsort()).view(*top_k_index.shape, -1)
        return (y * top_k_weights[..., None]).sum(1).to(x.dtype)
