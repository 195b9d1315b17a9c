"""The settings that trade a step's speed against its memory."""

from dataclasses import dataclass

from macft.recipe import Machine


@dataclass(frozen=True)
class RuntimeConfig:
    """Says how a step is run. The planner chooses it, and none of it changes what is learned."""

    micro_batch_tokens: int = 2048
    """The most distinct tokens in one micro-batch."""
    recompute: int = 0
    """How many of the lowest trained blocks keep only their input (activation checkpointing)."""
    loss_chunk: int = 256
    """How many positions have their logits computed at once."""
    offload: bool = False
    """Whether CUDA keeps Adam's moments and the recomputed blocks' inputs in host memory."""
    compile: bool = False
    """Whether the blocks run through `mx.compile` or `torch.compile`."""
    stream: int = 0
    """How many blocks are read from disk in each pass."""
    group_tokens: int = 0
    """The most tokens in a group of micro-batches that share one read of each streamed block. 0 means no grouping."""
    cuda_graphs: bool = False
    """Whether small micro-batches are replayed as CUDA graphs."""
    async_eval: bool = False
    """Whether MLX queues a whole step, instead of waiting after each block to get its memory back."""
    caches_frozen_outputs: bool = False
    """Whether each example's output of the blocks below the lowest adapted one is cached for later epochs."""
    reuses_heap: bool = False
    """Whether torch on a CPU keeps freed memory in the process, up to `malloc_trim_above`."""
    cache_bytes: int = 1 << 28
    """How much freed memory MLX may hold for reuse."""
    malloc_trim_above: int | None = None
    """The resident size, in bytes, past which torch on a CPU calls `malloc_trim`."""
    strict: bool = False
    """Whether a failure to compile or to capture a CUDA graph is an error, instead of a reason to do without."""

    @property
    def settings(self) -> dict[str, int | bool]:
        """The fields that a recipe can set, by their names under `machine`."""
        return {key: value for key, value in vars(self).items() if key in Machine.model_fields}
