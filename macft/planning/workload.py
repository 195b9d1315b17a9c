"""`Workload`: what the planner knows of a run, which is only what its memory and duration depend on."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from macft.adapters.adapter import A, Adapter, B
from macft.backends.block_sizes import BlockSizes, block_sizes
from macft.data.batching.order import DataOrder
from macft.data.batching.prefix_levels import sorted_by_prefix
from macft.data.examples import Examples
from macft.models.outputs import ModelOutput
from macft.models.spec import ModelSpec
from macft.planning.images import ImageWork, images_in

_STEPS_WITH_MOST_TOKENS = 48
_STEPS_WITH_LONGEST_EXAMPLES = 4
_TYPICAL_STEPS = 24
_EPOCHS_SEARCHED = 20


@dataclass(frozen=True)
class Stage:
    """One rank's part of a pipeline-parallel model."""

    layers: range
    rank: int
    ranks: int


class BlockKinds(NamedTuple):
    """Most blocks of a model are alike, so each kind's memory is counted once."""

    sizes: list[BlockSizes]
    kind_of_layer: list[int]
    """An index into `sizes` for each block, from the lowest trained one up."""


class Validation(NamedTuple):
    """A run's evaluations. Their examples may share fewer prefixes than the training steps do, or more."""

    examples: Examples
    typical_batches: list[list[int]]
    tokens: float
    """The tokens in all of them together."""


@dataclass(frozen=True)
class Workload:
    spec: ModelSpec
    bits: int | None
    """The bits of each frozen weight, or None if the model is not quantized."""
    trained_parameters: int
    trained_layer_count: int
    """How many blocks the backward pass goes through: those from the lowest trained one up."""
    dropout: bool
    shift: int
    """1 where each position predicts the next token, and 0 for a classifier."""
    examples: Examples
    steps: list[list[int]]
    """The example indices of the heaviest steps, or of this rank's part of them. They decide the peak."""
    total_tokens: float
    """The tokens that this rank trains on in the whole run."""
    process_bytes: int
    """The process's resident set size before the model loads, for torch on a CPU. It is 0 on other devices."""
    evaluated_tokens: float = 0
    """The tokens in all passes over the training examples that go only forward."""
    validation: Validation | None = None
    typical_steps: list[list[int]] = field(default_factory=list)
    """The example indices of a random sample of steps. They decide the duration."""
    stage: Stage | None = None
    """None unless the blocks are split across ranks."""
    has_soft_targets: bool = False
    """Whether the loss is a teacher's distribution, and not one token, at each loss position."""
    couples_examples: bool = False
    """As `Task.couples_examples`."""
    is_data_parallel: bool = False
    token_labels: int = 0
    """The outputs of a head on each token, or 0 if there is no such head."""
    fully_trained_layers: tuple[int, ...] = ()
    """The blocks that full fine-tuning trains, which have no frozen matrices."""
    image_work: ImageWork | None = None
    """None unless the examples have images."""
    expert_lora_parameters: int = 0
    """Those of the `trained_parameters` that are LoRA's on experts."""

    @property
    def is_pipeline_parallel(self) -> bool:
        return self.stage is not None

    @property
    def layers(self) -> range:
        """The blocks on this rank."""
        if self.stage:
            return self.stage.layers
        return range(self.spec.num_hidden_layers)

    @property
    def local_trained_layers(self) -> range:
        """The blocks on this rank that the backward pass goes through."""
        first_trained = self.spec.num_hidden_layers - self.trained_layer_count
        return range(max(self.layers.start, first_trained), self.layers.stop)

    @property
    def local_trained_parameters(self) -> int:
        return self.trained_parameters * len(self.local_trained_layers) // self.trained_layer_count

    @cached_property
    def block_kinds(self) -> BlockKinds:
        # A rank that trains nothing still holds one block's activations at a time.
        layers = self.local_trained_layers or self.layers[-1:]
        sizes = [block_sizes(self.spec.blocks[layer], self.spec) for layer in layers]
        kinds = list(dict.fromkeys(sizes))
        return BlockKinds(kinds, [kinds.index(size) for size in sizes])

    @cached_property
    def most_image_tokens_in_a_step(self) -> int:
        """Counts each of a step's distinct images once."""
        images_by_step = [images_in(self.examples, step) for step in self.steps if step]
        return max((sum(image.token_count for image in images) for images in images_by_step), default=0)

    @property
    def has_lm_head(self) -> bool:
        return self.shift == 1

    def takes_first_pass(self, micro_batch_count: int) -> bool:
        """Tells whether a step of so many micro-batches must first be run forward with no gradient."""
        has_other_ranks = self.is_data_parallel or self.is_pipeline_parallel
        return self.couples_examples and (has_other_ranks or micro_batch_count > 1)

    def one_example(self, length: int) -> "Workload":
        """Returns the same run on a single example of this length, with nothing shared and the most loss positions."""
        sequences = self.examples.width
        first_loss_position = 1 if self.has_lm_head or self.token_labels else length - 1
        loss_mask = np.tile(np.arange(length) >= first_loss_position, sequences)
        token_ids = np.arange(sequences * length, dtype=np.int32)
        offsets = np.arange(sequences + 1) * length
        return replace(self, examples=Examples(token_ids, loss_mask, offsets, np.zeros(1, int)), steps=[[0]])


def adapter_size(adapter: Adapter, spec: ModelSpec) -> tuple[int, int]:
    """Returns a workload's `trained_parameters` and `trained_layer_count`."""
    parameters = sum(tensor.size for tensor in adapter.tensors.values())
    layers = spec.num_hidden_layers - adapter.first_layer(spec)
    return parameters, layers


def token_label_count(adapter: Adapter, spec: ModelSpec) -> int:
    """Returns a workload's `token_labels`."""
    if adapter.output is not ModelOutput.TOKEN_LOGITS:
        return 0
    return len(adapter.tensors[f"{spec.family.token_head.output}.weight"])


def expert_lora_size(adapter: Adapter) -> int:
    """Returns a workload's `expert_lora_parameters`. Only the experts' A and B have three axes."""
    lora_tensors = [tensor for name, tensor in adapter.tensors.items() if name.endswith((A, B))]
    return sum(tensor.size for tensor in lora_tensors if len(tensor.shape) == 3)


def heaviest_steps(examples: Examples, order: DataOrder, steps: int) -> list[list[int]]:
    """Returns the steps with the most tokens, with the most distinct tokens, and with the longest examples."""
    lengths = examples.lengths.sum(axis=1)
    total_by_epoch = []
    distinct_by_epoch = []
    longest_by_epoch = []
    for epoch in range(min(_EPOCHS_SEARCHED, math.ceil(steps / order.steps_per_epoch))):
        shuffled_lengths = lengths[order.epoch(epoch)]
        step_starts = order.step_starts(epoch)
        total_by_epoch.append(np.add.reduceat(shuffled_lengths, step_starts))
        distinct_by_epoch.append(np.add.reduceat(shuffled_lengths - order.saved_tokens(epoch), step_starts))
        longest_by_epoch.append(np.maximum.reduceat(shuffled_lengths, step_starts))

    def top(by_epoch: list[np.ndarray], count: int) -> set[int]:
        by_step = np.concatenate(by_epoch)[:steps]
        return set(np.argsort(-by_step, kind="stable")[:count].tolist())

    heaviest = top(total_by_epoch, _STEPS_WITH_MOST_TOKENS) | top(distinct_by_epoch, _STEPS_WITH_MOST_TOKENS)
    heaviest |= top(longest_by_epoch, _STEPS_WITH_LONGEST_EXAMPLES)
    if order.epochs_to_reach_all > _EPOCHS_SEARCHED:  # With a small repeat, an example's turn may come later.
        reached = order.reached(steps)
        longest = np.argsort(-lengths[reached.indices], kind="stable")[:_STEPS_WITH_LONGEST_EXAMPLES]
        heaviest |= set((reached.steps[longest] - 1).tolist())
    return [order.step(index + 1) for index in sorted(heaviest)]


def typical_steps(order: DataOrder, steps: int) -> list[list[int]]:
    """Returns the first steps, which are a random sample since the examples are shuffled."""
    return [order.step(index + 1) for index in range(min(steps, _TYPICAL_STEPS))]


def typical_evaluation_batches(examples: Examples, batch_size: int) -> list[list[int]]:
    """Returns evenly spaced batches of examples that are sorted by prefix, as an evaluation sorts them."""
    indices = sorted_by_prefix(examples, range(len(examples)))
    starts = range(0, len(indices), batch_size)
    return [indices[start : start + batch_size] for start in starts[:: math.ceil(len(starts) / _TYPICAL_STEPS)]]
