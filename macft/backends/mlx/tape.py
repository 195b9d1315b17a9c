"""The forward and backward pass on MLX, one block at a time.

MLX frees memory only where its lazy graph is evaluated, so each block is evaluated, differentiated and perhaps compiled
on its own. Its backward pass is an `mx.vjp` that runs the block again, and takes each linear layer's output from the
forward pass, since the rest is cheap. A recomputed block has not saved those outputs, and first computes them anew.

The tape recognises a block's inputs by identity. So whatever one block hands to a later one gets its gradient, be it
the hidden states or shared keys and values.
"""

import copy
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import mlx.core as mx
import numpy as np

from macft.backends.mlx.arrays import Arrays, to_host, upload
from macft.backends.mlx.compiled import CompileCache
from macft.backends.mlx.forward_context import DeviceBatch
from macft.backends.mlx.layers.flat_cache import SHARED_KV, KeysAndValues, caches_that_share_kv
from macft.backends.mlx.model import DEEPSTACK, BlockArguments, BlockOutput, MakeInputs, MlxModel
from macft.backends.mlx.pytree import FlatTree, Structure, flatten, unflatten
from macft.backends.model_runner import BoundaryActivations
from macft.backends.runtime_config import RuntimeConfig
from macft.backends.streaming.lockstep import EndOfStage, Wait
from macft.backends.tape import BlockSchedule, Tape, TapePasses
from macft.data.batching.batches import MicroBatch

Result = TypeVar("Result")

_AllOutputs = tuple[BlockOutput, list[KeysAndValues]]
"""What a block returns, and the keys and values that it leaves in its caches for later blocks."""


class _OutputId(NamedTuple):
    """Names one of the arrays in a block's flattened `_AllOutputs`. The hidden states are at position 0."""

    layer_index: int
    position: int = 0


_EMBEDDINGS = _OutputId(-1)
"""The first block's input, which needs a gradient if new tokens' embeddings or a vision tower are trained."""
_MADE_FROM_EMBEDDINGS = (DEEPSTACK, "per_layer_input")
"""The keywords of a block's other inputs that then need one. A block has at most one of them."""


@dataclass
class _Entry:
    """All that one block's backward pass needs."""

    layer_index: int
    inputs: FlatTree
    sources: dict[int, _OutputId]
    """Where each of the inputs that need a gradient came from, by its position."""
    saved_outputs: Arrays | None
    """The outputs of its linear layers, or None if the block is to be recomputed."""


@dataclass
class MlxTape(Tape[mx.array, _Entry]):
    """Also carries the gradients from block to block, as MLX keeps no graph between them."""

    device_batch: DeviceBatch
    make_inputs: MakeInputs
    last_outputs: FlatTree | None = None
    """The `_AllOutputs` of the last block that ran."""
    tuple_length: int = 0
    """As in `BoundaryActivations`."""
    grads: dict[_OutputId, mx.array] = field(default_factory=dict)
    """The loss's gradient w.r.t. the outputs of the blocks that the backward pass has not reached yet."""


class _ForwardOptions(NamedTuple):
    """Says which results of a block's forward pass are wanted. A compiled function computes no others."""

    returns_outputs: bool
    saves_activations: bool


class _BackwardOptions(NamedTuple):
    """Says, by position, which of a block's inputs need a gradient, and which of its outputs have one."""

    input_positions: tuple[int, ...]
    output_positions: tuple[int, ...]


class MlxTapePasses(TapePasses[MlxTape, mx.array]):
    """Runs every forward and backward pass on MLX, except those of decoding."""

    _model: MlxModel

    def __init__(self, model: MlxModel) -> None:
        super().__init__(model)
        self.configure(self.runtime)

    def configure(self, runtime: RuntimeConfig) -> None:
        """Applies the settings, and forgets the compiled functions."""
        super().configure(runtime)
        self.compiled = CompileCache(runtime.compile)
        self.evaluate: Callable[..., object] = mx.async_eval if runtime.async_eval else mx.eval
        self._representatives: dict[int, int] = {}
        self._first_with_signature: dict[Hashable, int] = {}

    # Forward

    def _new_tape(self, batch: MicroBatch) -> MlxTape:
        device_batch = self._model.upload_batch(batch)
        return MlxTape(batch, device_batch, self._model.input_factory(batch, device_batch))

    def _record(self, schedule: BlockSchedule, tape: MlxTape, received: BoundaryActivations | None, wait: Wait) -> None:
        model = self._model
        layers = schedule.layers
        # The arrays that need a gradient, by `id`. Each is held too, so that its id is not used again.
        sources: dict[int, tuple[mx.array, _OutputId]] = {}
        if received:
            received_hidden = upload(received.values, model.activation_dtype)
            if schedule.input_needs_grad:
                sources[id(received_hidden)] = (received_hidden, _OutputId(layers.start - 1))

        def run_block(index: int, arguments: BlockArguments) -> BlockOutput:
            if received and index < layers.start:
                return received.as_block_output(received_hidden)
            if index >= layers.stop:
                raise EndOfStage
            with model.pass_suspended():
                wait(index)
            return self._record_block(schedule, tape, sources, index, arguments)

        with suppress(EndOfStage):
            tape.hidden = model.forward(tape.make_inputs(), tape.device_batch, run_block)

    def _record_block(
        self,
        schedule: BlockSchedule,
        tape: MlxTape,
        sources: dict[int, tuple[mx.array, _OutputId]],
        index: int,
        arguments: BlockArguments,
    ) -> BlockOutput:
        """Runs and evaluates one block, adds its entry to the tape, and adds its outputs to `sources`."""
        inputs = arguments.flatten()
        if self._trains_embeddings(tape):
            for source, array in _made_from_embeddings(index, arguments).items():
                sources[id(array)] = (array, source)

        saves_activations = schedule.saves_activations(index)
        options = _ForwardOptions(returns_outputs=True, saves_activations=saves_activations)
        outputs, saved_outputs = self._call_block(_block_forward, tape, index, inputs, options)
        self.evaluate(outputs, saved_outputs)

        # mlx-lm's code may change an array in place, as with `+=`. So it gets shallow copies, which `unflatten` makes.
        tape.last_outputs = flatten(outputs)
        outputs = unflatten(*tape.last_outputs)
        block_output, shared_kv = outputs
        tape.tuple_length = len(block_output) if isinstance(block_output, tuple) else 0
        for cache, keys_and_values in zip(caches_that_share_kv(*arguments), shared_kv):
            cache[SHARED_KV] = keys_and_values
        if not schedule.is_recorded(index):
            return block_output

        input_sources = {}
        for position, array in enumerate(inputs.arrays):
            if id(array) in sources:
                _, input_sources[position] = sources[id(array)]
        saved_inputs = FlatTree([copy.copy(array) for array in inputs.arrays], inputs.structure)
        tape.entries.append(_Entry(index, saved_inputs, input_sources, saved_outputs if saves_activations else None))
        for position, array in enumerate(flatten(outputs).arrays):
            if mx.issubdtype(array.dtype, mx.floating):
                sources[id(array)] = (array, _OutputId(index, position))
        return block_output

    def boundary_activations(self, tape: MlxTape) -> BoundaryActivations:
        assert tape.last_outputs
        return BoundaryActivations(to_host(tape.last_outputs.arrays[0]), tape.tuple_length)

    # Backward

    def start_backward(self, tape: MlxTape, grad: mx.array) -> None:
        assert tape.last_outputs
        (last_hidden, *other_outputs), structure = tape.last_outputs
        tape.last_outputs = None
        tape.hidden = None

        def after_last_block(hidden: mx.array) -> mx.array:
            # Calls the model with every block skipped, which leaves what follows them, such as the final norm.
            def skip_block(_index: int, _arguments: BlockArguments) -> BlockOutput:
                block_output, _ = unflatten([hidden, *other_outputs], structure)
                return block_output

            return self._model.forward(tape.make_inputs(), tape.device_batch, skip_block)

        if self._model.load_spec.resolved_placement.is_last:
            (grad,) = mx.vjp(after_last_block, [last_hidden], [grad])[1]
        tape.grads = {_OutputId(self._layers.stop - 1): grad.astype(last_hidden.dtype)}
        self.evaluate(list(tape.grads.values()))

    def _backward_one_block(self, tape: MlxTape) -> None:
        index = tape.entries[-1].layer_index
        # The entry is gone before the evaluation, so that MLX can free each of its arrays after their last use.
        self._add_block_gradients(tape, tape.entries.pop())
        self.evaluate(self._model.adapter.gradient(index), list(tape.grads.values()))

    def _add_block_gradients(self, tape: MlxTape, entry: _Entry) -> None:
        """Adds, without evaluating them, the gradients w.r.t. the block's trained tensors and by its inputs."""
        index = entry.layer_index
        saved_outputs = entry.saved_outputs
        if saved_outputs is None:
            recompute = _ForwardOptions(returns_outputs=False, saves_activations=True)
            _, saved_outputs = self._call_block(_block_forward, tape, index, entry.inputs, recompute)
            self.evaluate(saved_outputs)

        output_ids = sorted(output_id for output_id in tape.grads if output_id.layer_index == index)
        output_grads = [tape.grads.pop(output_id) for output_id in output_ids]
        options = _BackwardOptions(tuple(entry.sources), tuple(output_id.position for output_id in output_ids))
        gradient = self._model.adapter.optimizer.vectors("gradient")
        gradient[index], *input_grads = self._call_block(
            _block_backward, tape, index, entry.inputs, options, saved_outputs, output_grads, gradient[index]
        )

        for source, grad in zip(entry.sources.values(), input_grads):
            if source in tape.grads:
                grad = tape.grads[source] + grad
            tape.grads[source] = grad

    def _finish_backward(self, tapes: list[MlxTape]) -> list[np.ndarray]:
        adapter = self._model.adapter
        for tape in tapes:
            self._backward_embeddings(tape)
        if self._layers.start <= adapter.layout.first_layer:
            return []
        received = _OutputId(self._layers.start - 1)
        return [to_host(tape.grads.pop(received)) for tape in tapes]

    def _trains_embeddings(self, tape: MlxTape) -> bool:
        images = tape.batch.images
        return bool(self._model.adapter.new_tokens or (images and images.needs_gradient))

    def _backward_embeddings(self, tape: MlxTape) -> None:
        """Differentiates what mlx-lm does outside its blocks, by new tokens' rows and by the images' features."""
        model = self._model
        sources = sorted(source for source in tape.grads if source.layer_index == _EMBEDDINGS.layer_index)
        if not sources:
            return
        images = tape.batch.images
        module = model.spec.embed_tokens
        primals = {}
        if model.adapter.new_tokens:
            primals["trained_rows"] = model.adapter.token_rows(module)
        if images and images.needs_gradient:
            primals["features"] = upload(images.features)

        def embed(*values: mx.array) -> list[mx.array]:
            block_inputs: dict[_OutputId, mx.array] = {}

            def skip_block(index: int, arguments: BlockArguments) -> BlockOutput:
                block_inputs.update(_made_from_embeddings(index, arguments))
                if sources[-1] in block_inputs:
                    raise EndOfStage
                hidden = arguments.flatten().arrays[0]
                return BoundaryActivations(hidden, tape.tuple_length).as_block_output(hidden)

            with suppress(EndOfStage):
                model.forward(tape.make_inputs(**dict(zip(primals, values))), tape.device_batch, skip_block)
            return [block_inputs[source] for source in sources]

        _, primal_grads = mx.vjp(embed, list(primals.values()), [tape.grads.pop(source) for source in sources])
        grads = dict(zip(primals, primal_grads))
        if "trained_rows" in grads:
            model.adapter.add_row_grads(module, grads["trained_rows"])
        if images and "features" in grads:
            images.add_gradient(to_host(grads["features"]))

    # Compiling

    def _call_block(
        self,
        function: Callable[..., Result],
        tape: MlxTape,
        index: int,
        inputs: FlatTree,
        options: _ForwardOptions | _BackwardOptions,
        *more_arrays: Arrays | list[mx.array] | mx.array,
    ) -> Result:
        """Calls `_block_forward` or `_block_backward` for this block, compiled if it can be."""
        model = self._model
        device_batch = self._batch_for_block(tape, index)
        arrays = (model.adapter.vector(index), inputs.arrays, device_batch, *more_arrays)

        # A compiled function cannot look at values, as unverified code may, and as reading experts on demand does.
        can_compile = model.spec.family.verified and not model.context.need_experts
        if not (self.compiled.enabled and can_compile):
            return function(model, index, inputs.structure, options, None, *arrays)

        shaped_inputs = flatten((inputs.arrays, device_batch))
        shapes = (shaped_inputs.structure, *(tuple(array.shape) for array in shaped_inputs.arrays))
        compiled = self.compiled.get(shapes, function, model, self._representative(index), inputs.structure, options)
        return compiled(model.blocks[index].arrays, *arrays)

    def _batch_for_block(self, tape: MlxTape, index: int) -> DeviceBatch:
        """Returns the tape's `device_batch`. The last block also gets `last_layer_positions`, to skip other tokens."""
        is_last = index == self._model.spec.num_hidden_layers - 1
        if not is_last or tape.batch.last_layer_positions is None:
            return tape.device_batch
        device_batch = tape.device_batch.copy()
        device_batch["last_layer_positions"] = upload(tape.batch.last_layer_positions)
        return device_batch

    def _representative(self, index: int) -> int:
        """Returns the first block that differs from this one only in its arrays, so that its compiled code serves."""
        if index not in self._representatives:
            layout = self._model.adapter.layout
            signature = (
                self._model.blocks[index].signature,
                tuple(layout.lora_scales[index].items()),
                tuple(layout.shapes[index].items()),
            )
            self._representatives[index] = self._first_with_signature.setdefault(signature, index)
        return self._representatives[index]


def _made_from_embeddings(index: int, arguments: BlockArguments) -> dict[_OutputId, mx.array]:
    """Returns those of a block's inputs that come from the embeddings, and not from an earlier block."""
    arrays = {}
    if index == 0:
        arrays[_EMBEDDINGS] = arguments.flatten().arrays[0]
    for keyword in _MADE_FROM_EMBEDDINGS:
        array = arguments.kwargs.get(keyword)
        if isinstance(array, mx.array):
            arrays[_EMBEDDINGS._replace(position=1 + index)] = array
    return arrays


# The next two functions are the ones that are compiled. Their first four arguments are constants. Blocks that are alike
# share the compiled code, so `index` is then their representative, and `block_arrays` are the frozen arrays of the
# block that really runs. Without compiling, `block_arrays` is None. `vector` is the running block's trained tensors.


def _block_forward(
    model: MlxModel,
    index: int,
    structure: Structure,
    options: _ForwardOptions,
    block_arrays: list[mx.array] | None,
    vector: mx.array,
    inputs: list[mx.array],
    device_batch: DeviceBatch,
) -> tuple[_AllOutputs | None, Arrays]:
    """Returns the block's outputs, and the linear layers' outputs that its backward pass will need."""
    with model.blocks[index].using_arrays(block_arrays):
        outputs, linear_outputs = _run_block(model, index, vector, FlatTree(inputs, structure), device_batch)

    saved_outputs = {}
    if options.saves_activations:
        saved_outputs = dict(linear_outputs)
        # The last linear layer's output is usually just added to the residual stream, and no gradient needs its value.
        if saved_outputs and not model.spec.blocks[index].reads_last_output:
            saved_outputs.popitem()
    if not options.returns_outputs:
        return None, saved_outputs
    return outputs, saved_outputs


def _block_backward(
    model: MlxModel,
    index: int,
    structure: Structure,
    options: _BackwardOptions,
    block_arrays: list[mx.array] | None,
    vector: mx.array,
    inputs: list[mx.array],
    device_batch: DeviceBatch,
    saved_outputs: Arrays,
    output_grads: list[mx.array],
    gradient_so_far: mx.array,
) -> list[mx.array]:
    """Returns `gradient_so_far` plus the gradient w.r.t. `vector`, then those w.r.t. `options.input_positions`."""
    is_compiled = block_arrays is not None

    def block(vector: mx.array, *differentiated: mx.array) -> list[mx.array]:
        all_inputs = list(inputs)
        for position, array in zip(options.input_positions, differentiated):
            all_inputs[position] = array
        block_inputs = FlatTree(all_inputs, structure)
        outputs, _ = _run_block(model, index, vector, block_inputs, device_batch, saved_outputs, is_compiled)
        output_arrays = flatten(outputs).arrays
        return [output_arrays[position] for position in options.output_positions]

    primals = [vector] + [inputs[position] for position in options.input_positions]
    with model.blocks[index].using_arrays(block_arrays):
        _, (vector_grad, *input_grads) = mx.vjp(block, primals, output_grads)
    return [gradient_so_far + vector_grad, *input_grads]


def _run_block(
    model: MlxModel,
    index: int,
    vector: mx.array,
    inputs: FlatTree,
    device_batch: DeviceBatch,
    saved_outputs: Arrays | None = None,
    is_compiled: bool = False,
) -> tuple[_AllOutputs, Arrays]:
    """Runs a block as a pure function of its flattened inputs. Also returns its linear layers' outputs."""
    arguments = BlockArguments(*unflatten(*inputs))
    output, linear_outputs = model.apply_block(index, vector, device_batch, arguments, saved_outputs, is_compiled)

    input_dtype = inputs.arrays[0].dtype
    if not model.spec.family.verified and isinstance(output, mx.array):
        output = output.astype(input_dtype)
    output_dtype = flatten(output).arrays[0].dtype
    assert output_dtype == input_dtype, f"a block turned {input_dtype} into {output_dtype}"

    shared_kv = [cache[SHARED_KV] for cache in caches_that_share_kv(*arguments)]
    return (output, shared_kv), linear_outputs
