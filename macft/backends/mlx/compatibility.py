"""Checking that mlx-lm treats a model's weights and blocks in the way that macft counts on."""

import math

import mlx.core as mx
import numpy as np

from macft.backends.mlx import losses
from macft.backends.mlx.arrays import to_host
from macft.backends.mlx.builder import build_model
from macft.backends.mlx.forward_context import DeviceBatch
from macft.backends.mlx.model import BlockArguments, BlockOutput, MakeInputs, MlxModel
from macft.backends.mlx.pytree import FlatTree, flatten, unflatten
from macft.backends.refusals import LOGITS_ATOL, LOGITS_RTOL, UNKNOWN_LOGIT_SCALING
from macft.data.batching.batches import MicroBatch
from macft.data.batching.objectives import LogitScaling
from macft.models.weights.quantization import as_float32
from macft.models.weights.store import Weights

_SMALL_TENSOR_SIZE = 1 << 16
# mlx-lm may round a tensor to half precision, which is no change of its meaning.
_WEIGHT_RTOL = 0.01
_WEIGHT_ATOL = 1e-6


def find_incompatibility(model: MlxModel, batch: MicroBatch) -> str | None:
    """Runs the batch in several ways, and describes the first assumption that fails."""
    changed_name = _tensor_changed_on_loading(model.load_spec.weights)
    if changed_name:
        return f"mlx-lm changes its tensor {changed_name} in a way that macft does not know"

    device_batch = model.upload_batch(batch)
    make_inputs = model.input_factory(batch, device_batch)
    block_outputs: list[FlatTree] = []

    def run_and_record(index: int, arguments: BlockArguments) -> BlockOutput:
        block_outputs.append(flatten(model.run_block_eagerly(index, device_batch, arguments)))
        return unflatten(*block_outputs[-1])

    def replay(index: int, _arguments: BlockArguments) -> BlockOutput:
        return unflatten(*block_outputs[index])

    hidden = model.forward(make_inputs(), device_batch, run_and_record).astype(mx.float32)
    if len(block_outputs) != len(model.blocks):
        return "mlx-lm does not call each of its blocks once"

    if not model.spec.family.verified:  # A verified family's head is macft's own, whatever mlx-lm's does.
        # The head's matrix has been taken out, so mlx-lm's logits are just its scaling of the hidden states.
        logits = model.forward(make_inputs(), device_batch, replay, through=model.library_model)
        expected = losses.scale_and_cap(LogitScaling.of(model.spec), hidden)
        if not mx.allclose(logits.astype(mx.float32), expected, LOGITS_RTOL, LOGITS_ATOL):
            return UNKNOWN_LOGIT_SCALING

    if _computes_between_blocks(model, make_inputs, device_batch, block_outputs):
        return "mlx-lm computes between its blocks, where macft takes no gradient"
    return None


def _computes_between_blocks(
    model: MlxModel, make_inputs: MakeInputs, device_batch: DeviceBatch, block_outputs: list[FlatTree]
) -> bool:
    """Says whether anything but a later block reads a block's output. The tape would miss that gradient."""
    conditions = [mx.array(True)]
    returned: dict[int, mx.array] = {}  # By `id`. Holding the arrays keeps their ids from being used again.

    # Each block but the last returns NaN, which shows in anything that is computed from it.
    def return_nan(index: int, arguments: BlockArguments) -> BlockOutput:
        for array in arguments.flatten().arrays:
            if id(array) not in returned:
                conditions.append(~mx.isnan(array).any())
        arrays, structure = block_outputs[index]
        if index < len(block_outputs) - 1:
            arrays = [array * mx.nan for array in arrays]
        output = unflatten(arrays, structure)
        for array in flatten(output).arrays:
            returned[id(array)] = array
        return output

    hidden = model.forward(make_inputs(), device_batch, return_nan)
    conditions.append(~mx.isnan(hidden).any())

    # An assignment in place keeps an array's id, so the values are compared too.
    def compare_input(index: int, arguments: BlockArguments) -> BlockOutput:
        if index > 0:
            conditions.append(mx.array_equal(arguments.flatten().arrays[0], block_outputs[index - 1].arrays[0]))
        return unflatten(*block_outputs[index])

    model.forward(make_inputs(), device_batch, compare_input)
    return not mx.stack(conditions).all()


def _tensor_changed_on_loading(weights: Weights) -> str | None:
    """Names a tensor that mlx-lm's `sanitize` changes otherwise than macft does."""
    spec = weights.spec
    if weights.is_mlx or spec.stored_bits or spec.family.is_encoder:
        return None
    model = build_model(spec)
    sanitized = {}
    for path in weights.paths:
        sanitized.update(mx.load(str(path)))
    if hasattr(model, "sanitize"):
        sanitized = model.sanitize(sanitized)

    for name in _tensors_to_compare(weights):
        for mlx_name, ours in spec.mlx_layout.to_mlx(name, as_float32(weights.weight(name))):
            # A name that mlx-lm would not find is no danger, since macft has found the tensor's place.
            theirs = to_host(sanitized.pop(mlx_name)) if mlx_name in sanitized else ours
            has_same_shape = theirs.squeeze().shape == ours.squeeze().shape
            if not has_same_shape or not np.allclose(theirs, ours, _WEIGHT_RTOL, _WEIGHT_ATOL):
                return name
    return None


def _tensors_to_compare(weights: Weights) -> list[str]:
    """Returns every block's small tensors, the matrices of the first and last block, and the vectors outside them."""
    blocks = weights.spec.blocks
    names = []
    for block in blocks:
        is_first_or_last = block in (blocks[0], blocks[-1])
        for name, weight in block.weights.items():
            is_small = math.prod(weight.shape) <= _SMALL_TENSOR_SIZE
            if is_small or (is_first_or_last and len(weight.shape) < 3):
                names.append(f"{block.prefix}.{name}")
    return names + [name for name in weights.outside_blocks() if len(weights.stored[name].shape) < 2]
