"""Loading a model for an export, in less memory than any way of training it takes."""

import sys
from dataclasses import replace

from macft.adapters.adapter import Adapter
from macft.backends.devices import Device
from macft.backends.load_spec import LoadSpec
from macft.backends.placement import HEAD_SLICE_VALUES, in_slices, place
from macft.backends.process_group import SingleProcess
from macft.backends.runtime_config import RuntimeConfig
from macft.models.weights.store import Weights
from macft.notices import quiet
from macft.planning.planner import MIN_LOSS_CHUNK
from macft.runtime.engine import Engine

_MICRO_BATCH_TOKENS = 512
_LOSS_CHUNK = 128
_SHRINK_FACTOR = 4
_MAX_SLICES_IN_A_RESIDENT_HEAD = 2


def streamed_engine(weights: Weights, adapter: Adapter, device: Device, group_tokens: int = sys.maxsize) -> Engine:
    """Loads a model whose blocks, and any large head, are read from disk through one buffer. All are recomputed.

    The examples of one call all pass a block before any goes on to the next, however short memory is. So a `Probe`
    gets each block's whole sum at once, and the caller must bound the tokens in a call. A caller that has no
    probe can give `group_tokens` instead, which is the most that pass a block together.
    """
    spec = weights.spec
    num_layers = spec.num_hidden_layers
    placement = replace(place(spec, device, num_layers), buffers=1)
    head_slices = in_slices(spec.vocab_size, max(1, HEAD_SLICE_VALUES // spec.hidden_size))
    if len(head_slices) > _MAX_SLICES_IN_A_RESIDENT_HEAD:
        placement = replace(placement, head_slices=head_slices)

    runtime = RuntimeConfig(
        _MICRO_BATCH_TOKENS,
        recompute=num_layers,
        loss_chunk=_LOSS_CHUNK,
        stream=num_layers,
        group_tokens=group_tokens,
        cache_bytes=0,
    )
    load_spec = LoadSpec(weights, adapter, device, has_lm_head=True, placement=placement)
    with quiet(True):  # Its notices are about streaming, which the user has not asked for.
        return Engine(load_spec, runtime, _leaner, SingleProcess())


def _leaner(runtime: RuntimeConfig) -> RuntimeConfig | None:
    """Returns the settings to try after running out of memory: smaller micro-batches, down to single examples."""
    if runtime.micro_batch_tokens < _MICRO_BATCH_TOKENS // _SHRINK_FACTOR:
        return None
    return replace(runtime, micro_batch_tokens=runtime.micro_batch_tokens // _SHRINK_FACTOR, loss_chunk=MIN_LOSS_CHUNK)
