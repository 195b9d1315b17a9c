"""How many rows generation may hold in its cache."""

from dataclasses import dataclass, replace

from macft.backends.devices import Device
from macft.data.batching.packing import round_up
from macft.models.architecture import Architecture
from macft.planning.block_sizes import sizes_of
from macft.planning.planner import Plan

_MOST_ROWS, _MOST_ROWS_ON_CUDA = 64, 256
_SHARE_FOR_THE_CACHE = 0.6  # The rest is for a pass's own arrays, and for what the allocator holds back.
_COPIES_OF_LOGITS, _CONVOLVED_TOKENS, _LEAST_CAPACITY = 6, 4, 64


@dataclass(frozen=True)
class CacheRoom:
    token_bytes: int
    row_bytes: int
    """Whatever its length: its states and its logits."""
    spare_bytes: int
    most_rows: int

    def shape(self, rows: int, longest: int) -> tuple[int, int]:
        """The slots to allocate, and the tokens in each. It has room to grow, since each new shape is a copy."""
        return min(round_up(rows, 2), max(rows, self.most_rows)), round_up(longest, 4, _LEAST_CAPACITY)

    def size(self, rows: int, longest: int) -> int:
        """Two more rows stand for the shared prompt, and for prompts that are being read."""
        slots, capacity = self.shape(rows, longest)
        return (slots + 2) * (capacity * self.token_bytes + self.row_bytes)

    def size_alone(self, length: int) -> int:
        return self.size(1, length) // 3

    def fits(self, rows: int, longest: int) -> bool:
        return rows <= 1 or (
            rows <= self.most_rows and self.size(rows, longest) <= _SHARE_FOR_THE_CACHE * self.spare_bytes
        )


def cache_room(architecture: Architecture, device: Device, spare_bytes: int) -> CacheRoom:
    """`spare_bytes` is what the weights and all else that lasts leave of the budget."""
    width, token, states = 4 if device.activation_dtype == "float32" else 2, 0, []
    for block in architecture.blocks:
        if attention := block.attention:
            token += 2 * attention.num_key_value_heads * attention.head_dim * width
        elif not architecture.family.flat and not block.mixes_rows:
            token += 2 * architecture.hidden_size * width
        state = sizes_of(block, architecture).convolved * _CONVOLVED_TOKENS * width
        if recurrence := block.recurrence:
            state += 4 * recurrence.heads * recurrence.key_size * recurrence.value_size
        states.append(state)
    row = sum(states) + 4 * max(states) + 4 * _COPIES_OF_LOGITS * architecture.vocab_size
    return CacheRoom(token, row, spare_bytes, _MOST_ROWS_ON_CUDA if device.kind == "cuda" else _MOST_ROWS)


def spare_bytes(plan: Plan) -> int:
    """Between the steps of a run."""
    return plan.device.budget - plan.footprint.total + plan.footprint.activations + plan.footprint.loss


def with_cache(plan: Plan, rows: int) -> Plan:
    """For a run that draws answers before each step. Their cache is freed before the step's activations are made."""
    room, longest = (
        cache_room(plan.work.architecture, plan.device, spare_bytes(plan)),
        int(plan.work.examples.lengths.max()),
    )
    most = max(count for count in range(1, rows + 1) if room.fits(count, longest))
    size = room.size(most, longest) if most > 1 else room.size_alone(longest)
    beyond = max(0, size - plan.footprint.activations - plan.footprint.loss)
    return replace(plan, footprint=replace(plan.footprint, activations=plan.footprint.activations + beyond))
