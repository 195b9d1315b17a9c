"""Loads a model for forward passes only, and fits it to the memory budget without the training planner."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from macft.adapters.source import Source
from macft.backends.choice import choose_device, process_bytes
from macft.backends.devices import Device
from macft.backends.load_spec import LoadSpec
from macft.backends.placement import place
from macft.backends.process_group import SingleProcess
from macft.backends.runtime_config import RuntimeConfig
from macft.backends.self_check.runner import self_checked
from macft.data.images.record import ImageRecord
from macft.errors import MacftError
from macft.files import readable
from macft.notices import notice
from macft.planning.fallback import streaming_more
from macft.planning.memory import weight_bytes
from macft.planning.planner import (
    MAX_LOSS_CHUNK,
    MAX_MICRO_BATCH_TOKENS,
    MIN_LOSS_CHUNK,
    MIN_MICRO_BATCH_TOKENS,
    requested_stream_count,
)
from macft.recipe import Machine
from macft.runtime.engine import Engine
from macft.runtime.image_features import ImageEncoder

_BYTES_PER_ADAPTER_VALUE = 4  # Adapters are float32.
_FALLBACK_BITS = 4
# Once some layers must be streamed, the weights take at most this share of the memory. The rest is for activations.
_WEIGHT_SHARE_WHEN_STREAMING = 0.6
_BYTES_PER_HIDDEN_VALUE = 32  # For a token that waits between layers in a group of micro-batches.
_MAX_MICRO_BATCHES_IN_A_GROUP = 8
_SHRINK_FACTOR = 4  # Each try after running out of memory has micro-batches this many times smaller.


def load_engine(source: Source, machine: Machine, others: Sequence[Source] = ()) -> Engine:
    """Loads the source's model. `others` are adapters of the same base model that will take turns with it."""
    sources = (source, *others)
    has_lm_head = any(each.has_lm_head for each in sources)
    model_spec = source.model.spec
    num_layers = model_spec.num_hidden_layers
    device = choose_device(machine).suited_to(model_spec)
    available_bytes = device.budget - process_bytes(device) - sum(map(_adapter_bytes, sources))
    if model_spec.vision and any(each.metadata.has_images for each in sources):
        # The tower is loaded for the first image that is not stored.
        available_bytes -= model_spec.tower_shapes.parameters * device.activation_bytes

    def weights_size(bits: int | None, streamed_layers: int) -> int:
        placement = place(model_spec, device, streamed_layers)
        return weight_bytes(model_spec, bits, device, has_lm_head, placement)

    bits = source.bits
    streamed_layers = requested_stream_count(machine, num_layers)
    # A plain model, or an adapter from another program, does not say how it is to be quantized.
    may_quantize = not source.metadata.recipe and not bits
    if may_quantize and weights_size(bits, streamed_layers) > device.budget:
        size = readable(weights_size(bits, streamed_layers))
        notice(f"The weights need {size}, over the budget of {readable(device.budget)}. Using them at 4 bits.")
        bits = _FALLBACK_BITS

    if machine.stream == "auto" and weights_size(bits, 0) > available_bytes > weights_size(bits, num_layers):
        limit = _WEIGHT_SHARE_WHEN_STREAMING * available_bytes
        # The fewest layers that bring the weights under the limit, or else all of them.
        streamed_layers = bisect_left(range(num_layers), True, lo=1, key=lambda n: weights_size(bits, n) <= limit)
    if weights_size(bits, streamed_layers) > device.budget:
        size = readable(weights_size(bits, streamed_layers))
        raise MacftError(f"The weights need {size}, and the budget is {readable(device.budget)}.")
    if streamed_layers:
        notice(
            f"{streamed_layers} of the {num_layers} blocks are read from disk in each forward pass. "
            "Generation is slow, since each token takes a pass."
        )

    device = self_checked(device, streams=streamed_layers > 0)
    free_bytes = available_bytes - weights_size(bits, streamed_layers)
    runtime = _runtime_config(machine, device, streamed_layers, free_bytes, model_spec.hidden_size)
    placement = place(model_spec, device, streamed_layers)
    load_spec = LoadSpec(source.model.weights(bits), source.adapter, device, has_lm_head, placement=placement)
    # Streaming saves memory only if the model has more layers than the stream has buffers.
    may_stream = machine.stream == "auto" and num_layers > placement.buffers
    leaner = partial(_leaner, num_layers=num_layers, may_stream=may_stream)
    is_auto = machine.micro_batch_tokens == "auto"
    return Engine(load_spec, runtime, leaner, SingleProcess(), free_bytes=free_bytes, may_raise_token_limit=is_auto)


def store_image_features(source: Source, machine: Machine, images: Sequence[ImageRecord]) -> None:
    """Encodes the images that the cache lacks for `load_engine`'s engine, with nothing but the tower in memory."""
    device = self_checked(choose_device(machine).suited_to(source.model.spec))
    with closing(ImageEncoder(source.model.weights(), source.adapter, device)) as encoder:
        encoder.prepare_alone(images, SingleProcess())


def _adapter_bytes(source: Source) -> int:
    return _BYTES_PER_ADAPTER_VALUE * sum(tensor.size for tensor in source.adapter.tensors.values())


def _runtime_config(
    machine: Machine, device: Device, streamed_layers: int, free_bytes: int, hidden_size: int
) -> RuntimeConfig:
    """Returns the first settings to try. Those left at `auto` are half of the most that training would use."""
    micro_batch_tokens = machine.micro_batch_tokens
    if micro_batch_tokens == "auto":
        micro_batch_tokens = MAX_MICRO_BATCH_TOKENS[device.kind] // 2
    loss_chunk = machine.loss_chunk
    if loss_chunk == "auto":
        loss_chunk = MAX_LOSS_CHUNK[device.kind] // 2

    group_tokens = 0
    if streamed_layers:
        # Micro-batches in a group share each read from disk. Their activations may take half of the spare memory.
        tokens_that_fit = max(0, free_bytes) // (2 * _BYTES_PER_HIDDEN_VALUE * hidden_size)
        group_tokens = min(tokens_that_fit, _MAX_MICRO_BATCHES_IN_A_GROUP * micro_batch_tokens)
    return RuntimeConfig(micro_batch_tokens, loss_chunk=loss_chunk, stream=streamed_layers, group_tokens=group_tokens)


def _leaner(runtime: RuntimeConfig, num_layers: int, may_stream: bool) -> RuntimeConfig | None:
    """Returns the settings to try after running out of memory: smaller micro-batches, and then more streaming."""
    if runtime.micro_batch_tokens >= MIN_MICRO_BATCH_TOKENS:
        return replace(
            runtime,
            micro_batch_tokens=runtime.micro_batch_tokens // _SHRINK_FACTOR,
            group_tokens=runtime.group_tokens // _SHRINK_FACTOR,
            loss_chunk=MIN_LOSS_CHUNK,
            cache_bytes=0,
        )
    if may_stream and runtime.stream < num_layers:
        return streaming_more(runtime, range(num_layers))
    return None
