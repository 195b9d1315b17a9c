"""What to give up next when a step runs out of memory in spite of its plan. What costs the least speed goes first."""

from dataclasses import replace

from macft.backends.runtime_config import RuntimeConfig
from macft.planning.memory import without_fragmentation
from macft.planning.planner import MIN_LOSS_CHUNK, MIN_MICRO_BATCH_TOKENS, Plan

# Two stream buffers take the place of two blocks, so streaming saves memory only from the third block on.
_STREAM_BUFFERS = 2


def leaner(runtime: RuntimeConfig, plan: Plan) -> RuntimeConfig | None:
    """Returns the next settings to try, or None if nothing is left to give up."""
    workload = plan.workload
    spent_headroom = runtime.cuda_graphs or runtime.caches_frozen_outputs or runtime.async_eval or runtime.reuses_heap
    runtime = _without_spent_headroom(runtime, plan)
    if spent_headroom:
        return runtime

    tokens = min(runtime.micro_batch_tokens, plan.largest_tokens)
    longest_example = int(workload.examples.lengths.sum(axis=1).max())
    trained_layers = len(workload.local_trained_layers)
    if plan.may_stream and 0 < runtime.stream < len(workload.layers):
        return streaming_more(runtime, workload.layers)
    if runtime.group_tokens > tokens:
        return replace(runtime, group_tokens=runtime.group_tokens // 2)
    if tokens // 2 >= max(longest_example, MIN_MICRO_BATCH_TOKENS):
        return replace(runtime, micro_batch_tokens=tokens // 2)
    if runtime.recompute < trained_layers:
        return replace(runtime, recompute=trained_layers)
    if workload.has_lm_head and runtime.loss_chunk > MIN_LOSS_CHUNK:
        return replace(runtime, loss_chunk=MIN_LOSS_CHUNK)
    if plan.device.kind == "cuda" and not runtime.offload:
        return replace(runtime, offload=True)
    if tokens > MIN_MICRO_BATCH_TOKENS:
        return replace(runtime, micro_batch_tokens=tokens // 2)
    if tokens > 1:  # One example in each micro-batch.
        return replace(runtime, micro_batch_tokens=1)
    if plan.may_stream and not runtime.stream and len(workload.layers) > _STREAM_BUFFERS:
        return streaming_more(runtime, workload.layers)
    return None


def _without_spent_headroom(runtime: RuntimeConfig, plan: Plan) -> RuntimeConfig:
    """Turns off the settings that only spend spare memory on speed, and shrinks MLX's buffer cache."""
    if runtime.reuses_heap:
        runtime = replace(runtime, malloc_trim_above=without_fragmentation(plan.footprint, plan.device))
    # On Metal, a step with no buffer cache at all is very slow.
    cache_bytes = runtime.cache_bytes // 2 if plan.device.kind == "gpu" else 0
    return replace(
        runtime,
        cuda_graphs=False,
        caches_frozen_outputs=False,
        async_eval=False,
        reuses_heap=False,
        cache_bytes=cache_bytes,
    )


def streaming_more(runtime: RuntimeConfig, layers: range) -> RuntimeConfig:
    """Streams another quarter of the blocks, and at least enough to save memory."""
    more = max(_STREAM_BUFFERS + 1, len(layers) // 4)
    return replace(runtime, stream=min(len(layers), runtime.stream + more))
