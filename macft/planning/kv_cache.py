"""How many sequences generation may hold in its KV cache at once."""

from dataclasses import dataclass, replace

from macft.backends.block_sizes import block_sizes
from macft.backends.devices import Device
from macft.backends.memory_model import FLOAT32_BYTES
from macft.data.batching.padding import round_up
from macft.models.spec import ModelSpec
from macft.planning.planner import Plan

_MAX_ROWS = 64
_MAX_ROWS_ON_CUDA = 256
_MIN_CAPACITY = 64
# The rest of the free memory is for a pass's own arrays, and for what the allocator holds back.
_SHARE_FOR_THE_CACHE = 0.6
# Beside the rows that are decoding, there is a shared prefix, and prompts that are being prefilled.
_EXTRA_ROWS = 2
_COPIES_OF_LOGITS = 6
_WORKING_COPIES_OF_A_STATE = 4
_CONVOLUTION_KERNEL_SIZE = 4


@dataclass(frozen=True)
class KvCacheBudget:
    token_bytes: int
    """The keys and values of one token, in all blocks."""
    row_bytes: int
    """What a row takes whatever its length: its recurrent states and its logits."""
    free_bytes: int
    max_rows: int

    def shape(self, rows: int, longest: int) -> tuple[int, int]:
        """Returns the slots to allocate, and the tokens in each. They leave room to grow, since growing is a copy."""
        slots = min(round_up(rows, 2), max(rows, self.max_rows))
        capacity = round_up(longest, 4, _MIN_CAPACITY)
        return slots, capacity

    def size(self, rows: int, longest: int) -> int:
        """Returns the bytes that batched generation takes."""
        slots, capacity = self.shape(rows, longest)
        return (slots + _EXTRA_ROWS) * (capacity * self.token_bytes + self.row_bytes)

    def size_alone(self, length: int) -> int:
        """Returns the bytes that a single sequence takes."""
        return self.size(1, length) // (1 + _EXTRA_ROWS)

    def fits(self, rows: int, longest: int, other_tokens: int = 0) -> bool:
        """Tells whether this many rows may decode together, beside the keys and values of `other_tokens`.

        One row always may.
        """
        if rows <= 1:
            return True
        size = self.size(rows, longest) + other_tokens * self.token_bytes
        return rows <= self.max_rows and size <= _SHARE_FOR_THE_CACHE * self.free_bytes


def kv_cache_budget(spec: ModelSpec, device: Device, free_bytes: int) -> KvCacheBudget:
    """Sizes a model's KV cache. `free_bytes` is what the weights, and all else that stays allocated, leave unused."""
    values_per_token = 0
    state_sizes = []
    for block in spec.blocks:
        if block.attention:
            values_per_token += 2 * block.attention.num_key_value_heads * block.attention.head_dim
        elif (
            not spec.family.runs_on_distinct_tokens and not block.has_convolution_or_recurrence
        ):  # Attention of a shape that is not known.
            values_per_token += 2 * spec.hidden_size

        convolution_size = block_sizes(block, spec).convolution_size
        state_size = convolution_size * _CONVOLUTION_KERNEL_SIZE * device.activation_bytes
        recurrence = block.recurrence
        if recurrence:
            state_size += FLOAT32_BYTES * recurrence.heads * recurrence.key_size * recurrence.value_size
        state_sizes.append(state_size)

    row_bytes = sum(state_sizes) + _WORKING_COPIES_OF_A_STATE * max(state_sizes)
    row_bytes += _COPIES_OF_LOGITS * FLOAT32_BYTES * spec.vocab_size
    max_rows = _MAX_ROWS_ON_CUDA if device.kind == "cuda" else _MAX_ROWS
    return KvCacheBudget(values_per_token * device.activation_bytes, row_bytes, free_bytes, max_rows)


def free_bytes_between_steps(plan: Plan) -> int:
    return plan.headroom + plan.footprint.temporary


def with_kv_cache(plan: Plan, rows: int) -> Plan:
    """Allows for sampling `rows` completions before each step. Their cache is freed before the step's forward pass."""
    budget = kv_cache_budget(plan.workload.spec, plan.device, free_bytes_between_steps(plan))
    longest = int(plan.workload.examples.lengths.max())
    rows_at_once = max(count for count in range(1, rows + 1) if budget.fits(count, longest))
    size = budget.size(rows_at_once, longest) if rows_at_once > 1 else budget.size_alone(longest)
    beyond_a_step = max(0, size - plan.footprint.temporary)
    planned = replace(plan.footprint, activations=plan.footprint.activations + beyond_a_step)
    return replace(plan, footprint=planned)
