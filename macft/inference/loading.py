"""Loading a source for forward passes only."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from macft.adapters.source import Source
from macft.backends.choice import choose_device, process_bytes
from macft.backends.model_runner import LoadSpec, RuntimeConfig
from macft.backends.placement import place
from macft.backends.process_group import SingleProcess
from macft.backends.self_check.verdict import prove
from macft.errors import MacftError
from macft.files import readable
from macft.notices import notice
from macft.planning.memory import weight_bytes
from macft.planning.planner import LEAST_CHUNK, LEAST_TOKENS, MOST_CHUNK, MOST_TOKENS, asked_to_stream, streaming_more
from macft.recipe import Machine
from macft.runtime.engine import Engine

_SHARE_FOR_STREAMED_WEIGHTS = 0.6
_BYTES_PER_HIDDEN_VALUE = 32  # For a token that waits in a group.


def load_engine(source: Source, machine: Machine, others: Sequence[Source] = ()) -> Engine:
    """`others` have the same base, and take turns with it."""
    has_lm_head = any(own.has_lm_head for own in (source, *others))
    adapters = sum(4 * value.size for own in (source, *others) for value in own.adapter.tensors.values())
    architecture, bits, count = source.model.architecture, source.bits, source.model.architecture.num_layers
    device = choose_device(machine).suited_to(architecture)
    room = device.budget - process_bytes(device) - adapters

    def needed(stream: int) -> int:
        return weight_bytes(architecture, bits, device, has_lm_head, place(architecture, device, stream))

    stream = asked_to_stream(machine, count)
    # A plain model, or an adapter from elsewhere, does not say how it is to be quantized.
    if needed(stream) > device.budget and not source.metadata.recipe and not bits:
        size, budget = readable(needed(stream)), readable(device.budget)
        notice(f"The weights need {size}, over the budget of {budget}. Using them at 4 bits.")
        bits = 4
    if machine.stream == "auto" and needed(0) > room > needed(count):
        stream = bisect_left(range(count), True, 1, key=lambda n: needed(n) <= _SHARE_FOR_STREAMED_WEIGHTS * room)
    if needed(stream) > device.budget:
        raise MacftError(f"The weights need {readable(needed(stream))}, and the budget is {readable(device.budget)}.")
    if stream:
        notice(
            f"{stream} of the {count} blocks are read from disk in each pass. Generating is slow: each token is one."
        )
    device = prove(device, streams=stream > 0)
    tokens = MOST_TOKENS[device.kind] // 2 if machine.micro_batch_tokens == "auto" else machine.micro_batch_tokens
    chunk = MOST_CHUNK[device.kind] // 2 if machine.loss_chunk == "auto" else machine.loss_chunk
    waiting = max(0, room - needed(stream)) // (2 * _BYTES_PER_HIDDEN_VALUE * architecture.hidden_size)
    runtime = RuntimeConfig(
        tokens, loss_chunk=chunk, stream=stream, group_tokens=min(waiting, 8 * tokens) * bool(stream)
    )
    placement = place(architecture, device, stream)

    def leaner(runtime: RuntimeConfig) -> RuntimeConfig | None:
        if runtime.micro_batch_tokens >= LEAST_TOKENS:
            smaller = {name: getattr(runtime, name) // 4 for name in ("micro_batch_tokens", "group_tokens")}
            return replace(runtime, **smaller, loss_chunk=LEAST_CHUNK, cache_bytes=0)
        may_stream = machine.stream == "auto" and runtime.stream < count and count > placement.buffers
        return streaming_more(runtime, range(count)) if may_stream else None

    load_spec = LoadSpec(source.model.weights(bits), source.adapter, device, has_lm_head, placement=placement)
    return Engine(load_spec, runtime, leaner, SingleProcess(), spare_bytes=room - needed(stream))
