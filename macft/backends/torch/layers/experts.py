"""The experts of a mixture-of-experts block, frozen and with an optional LoRA update."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor, nn

from macft.backends.torch.forward_context import ForwardContext
from macft.backends.torch.kernels.grouped_matmul import GroupedMatmul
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


@dataclass(frozen=True)
class Routing:
    """Says which expert each row goes to, for rows that are sorted by expert."""

    experts: Tensor
    """(rows,)"""
    num_experts: int

    @cached_property
    def offsets(self) -> Tensor:
        """(num_experts + 1,) in int32: where each expert's rows begin. It waits for nothing."""
        boundaries = torch.arange(self.num_experts + 1, dtype=self.experts.dtype, device=self.experts.device)
        return torch.searchsorted(self.experts, boundaries, out_int32=True)

    @cached_property
    def counts(self) -> list[int]:
        """How many rows each expert has. It waits for the device."""
        return torch.bincount(self.experts, minlength=self.num_experts).tolist()

    def experts_in_use(self) -> Iterator[int]:
        """Yields the experts that have rows. It waits for the device only if it is iterated."""
        for expert, count in enumerate(self.counts):
            if count:
                yield expert


class LoraExpertLinear(LoraLayer):
    """One projection of all the experts. Each of its tensors has the experts as an extra first axis."""

    def __init__(self, context: ForwardContext, dtype: torch.dtype, is_grouped: bool) -> None:
        """If `is_grouped`, Triton multiplies for all the experts at once. Otherwise they take turns."""
        super().__init__(context, dtype)
        self.is_grouped = is_grouped

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        """Maps `x`, (rows, in_features), to (rows, out_features)."""

        def get_matrices() -> FrozenMatrix:
            if self.is_streamed:
                self.context.need_experts(routing.experts_in_use())
            return self.frozen

        lora_b = None if self.lora_b is None else self.lora_b[:, self.lora_outputs]
        if self.is_grouped:
            trained_weight = self.weight if self.weight.requires_grad else None
            y = GroupedMatmul.apply(x, trained_weight, self.lora_a, lora_b, self.scale, routing.offsets, get_matrices)
        else:
            y = self._project_in_turn(x, routing.counts, get_matrices)
            if self.lora_a is not None and lora_b is not None:
                y = y + self._lora_update(x, routing.counts, self.lora_a, lora_b)
        if self.bias is not None:
            y = y + self.bias[routing.experts]
        return y

    def _project_in_turn(self, x: Tensor, counts: list[int], get_matrices: Callable[[], FrozenMatrix]) -> Tensor:
        if self.weight.requires_grad:  # In full fine-tuning.
            by_expert = zip(x.split(counts), self.weight)
            return torch.cat([rows @ weight.to(x.dtype).T for rows, weight in by_expert if len(rows)])
        return ExpertMatmul.apply(x, get_matrices, counts)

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
        routing = Routing(experts, self.num_experts)
        rows = gather(x, order // top_k)

        inner = self.up_proj(rows, routing)
        if self.has_gate:
            stack_axis = 2 if self.is_interleaved else 1
            inner = torch.stack([self.gate_proj(rows, routing), inner], stack_axis).flatten(1)
        y = self.down_proj(self.activation(inner), routing)

        y = y.index_select(0, order.argsort()).view(*top_k_index.shape, -1)
        return (y * top_k_weights[..., None]).sum(1).to(x.dtype)
