"""Forward through the library's model with a tape, and back through its blocks one at a time.

MLX frees memory only where its lazy graph is evaluated, so each block is compiled and evaluated on its own. A block
that is not recomputed keeps only its linear layers' outputs: the rest of its forward pass is cheap to run again.
The tape knows a block's inputs by identity, so whatever one block hands to a later one gets its gradient.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mlx.core as mx

from macft.backends.mlx.arrays import upload
from macft.backends.mlx.call import Arrays
from macft.backends.mlx.compiled import Compiled
from macft.backends.mlx.model import Context, MlxModel
from macft.backends.mlx.trees import flatten, sharing_caches, unflatten
from macft.backends.model_runner import BoundaryActivations, RuntimeConfig
from macft.backends.streaming.lockstep import EndOfStage, Wait, in_lockstep
from macft.data.batching.batches import MicroBatch

Place = tuple[int, int]
"""A block, and one of its outputs."""
_EMBEDDED: Place = -1, 0


@dataclass
class _Entry:
    index: int
    inputs: list[mx.array]
    description: Hashable
    sources: dict[int, Place]
    """Where those inputs came from that need a gradient."""
    kept: Arrays | None


@dataclass
class Tape:
    batch: MicroBatch
    context: Context
    make_inputs: Callable[..., tuple[Any, ...]]
    entries: list[_Entry] = field(default_factory=list)
    last: tuple[list[mx.array], Hashable] = ([], None)
    """The last block's outputs."""
    hidden: Any = None
    """The last hidden states, on the last rank."""
    grads: dict[Place, mx.array] = field(default_factory=dict)


class BlockPasses:
    def __init__(self, model: MlxModel) -> None:
        self._model, self._optimizer, self._first = model, model.trained.optimizer, model.trained.parameters.first_layer
        self._layers = model.load_spec.placed.layers
        self.configure(RuntimeConfig())

    def configure(self, runtime: RuntimeConfig) -> None:
        self.runtime, self.compiled = runtime, Compiled(runtime.compile)
        self._model.call.keeps_attention = runtime.keeps_attention
        self.evaluate: Callable[..., Any] = mx.async_eval if runtime.queues else mx.eval
        self._stand_ins: dict[int, int] = {}
        self._firsts: dict[Hashable, int] = {}

    def forward(
        self,
        batches: Sequence[MicroBatch],
        inputs: Sequence[BoundaryActivations] | None,
        training: bool,
        stop: int | None = None,
    ) -> list[Tape]:
        """The first rank's `inputs` stand for its frozen blocks. `stop` is a block to end before."""
        start = self._layers.start or (self._first if inputs else 0)
        run = partial(self._pass, range(start, stop or self._layers.stop), training)
        contexts = list(map(self._model.context, batches))
        tapes = [Tape(batch, context, self._model.inputs(batch, context)) for batch, context in zip(batches, contexts)]
        passes = [partial(run, tape, inputs[n] if inputs else None) for n, tape in enumerate(tapes)]
        in_lockstep(passes, self._model.holding)
        return tapes

    def start_back(self, tape: Tape, grad: mx.array) -> None:
        """`grad` is by the last hidden states, or by those that went to the next rank."""
        (outputs, description), tape.last, tape.hidden = tape.last, ([], None), None

        def ending(states: mx.array) -> mx.array:
            """The library's model again with no blocks. Only what follows the last one is evaluated."""
            given = [states, *outputs[1:]]
            return self._model.hidden(tape.make_inputs(), tape.context, lambda *_: unflatten(given, description)[0])

        if self._model.load_spec.placed.is_last:
            (grad,) = mx.vjp(ending, outputs[:1], [grad])[1]
        tape.grads = {(self._layers.stop - 1, 0): grad.astype(outputs[0].dtype)}
        self.evaluate(list(tape.grads.values()))

    def backward(self, tapes: list[Tape]) -> list[mx.array]:
        """Returns the gradients by the hidden states that came from the rank before, if it trains any block."""
        while tapes[0].entries:
            with self._model.holding(tapes[0].entries[-1].index):
                for tape in tapes:
                    self._back_through_block(tape)
        for tape in tapes if self._model.trained.adapter.tokens else ():
            self._back_to_rows(tape)
        return [tape.grads.pop((self._layers.start - 1, 0)) for tape in tapes if self._layers.start > self._first]

    def _pass(
        self, layers: range, training: bool, tape: Tape, received: BoundaryActivations | None, wait: Wait
    ) -> None:
        model, lowest = self._model, max(self._first, layers.start)
        handed: dict[int, tuple[mx.array, Place]] = {}
        if received:
            states = upload(received.values, model.activation_dtype)
            handed |= {id(states): (states, (layers.start - 1, 0))} if layers.start > self._first else {}

        def run_block(index: int, args: Any, kwargs: Any) -> Any:
            if received and index < layers.start:
                return received.result(states)
            if index >= layers.stop:
                raise EndOfStage
            with model.set_aside():
                wait(index)
            given, description = flatten((args, kwargs))
            if not index and model.trained.adapter.tokens:
                handed[id(given[0])] = given[0], _EMBEDDED
            keeps = training and index >= lowest + self.runtime.recompute
            outputs, kept = self._call(_forward, index, description, (True, keeps), given, self._context(tape, index))
            self.evaluate(outputs, kept)
            tape.last = flatten(outputs)
            result, shared = outputs = unflatten(*tape.last)
            for cache, values in zip(sharing_caches(args, kwargs), shared):
                cache["shared"] = values
            if training and index >= self._first:
                sources = {number: handed[id(array)][1] for number, array in enumerate(given) if id(array) in handed}
                tape.entries.append(
                    _Entry(index, unflatten(*flatten(given)), description, sources, kept if keeps else None)
                )
                for number, array in enumerate(flatten(outputs)[0]):
                    if _is_float(array):
                        handed[id(array)] = array, (index, number)
            return result

        with suppress(EndOfStage):
            tape.hidden = model.hidden(tape.make_inputs(), tape.context, run_block)

    def _back_through_block(self, tape: Tape) -> None:
        gradient, entry, grads = self._optimizer.vectors("gradient"), tape.entries.pop(), tape.grads
        index, kept, context = entry.index, entry.kept, self._context(tape, entry.index)
        if kept is None:
            kept = self._call(_forward, index, entry.description, (False, True), entry.inputs, context)[1]
            self.evaluate(kept)
        used = tuple(sorted(number for block, number in grads if block == index))
        flags, given = (tuple(entry.sources), used), [grads.pop((index, number)) for number in used]
        found, *of_inputs = self._call(_backward, index, entry.description, flags, entry.inputs, context, kept, given)
        gradient[index] = gradient[index] + found
        for place, one in zip(entry.sources.values(), of_inputs):
            grads[place] = grads[place] + one if place in grads else one
        del entry, kept, found, given, of_inputs
        self.evaluate(gradient[index], list(grads.values()))

    def _back_to_rows(self, tape: Tape) -> None:
        """Through what the library does before its first block, to the trained rows of the embedding."""
        model, found = self._model, []

        def first_block(_: int, args: Any, kwargs: Any) -> None:
            found.append(flatten((args, kwargs))[0][0])
            raise EndOfStage

        def embedded(rows: mx.array) -> mx.array:
            with suppress(EndOfStage):
                model.hidden(tape.make_inputs(rows), tape.context, first_block)
            return found.pop()

        table = model.architecture.embedding
        (grad,) = mx.vjp(embedded, [model.trained.token_rows(table)], [tape.grads.pop(_EMBEDDED)])[1]
        model.trained.add_row_grads(table, grad)

    def _context(self, tape: Tape, index: int) -> Context:
        is_last, needed = index == self._model.architecture.num_layers - 1, tape.batch.needed
        return tape.context | {"needed": upload(needed)} if is_last and needed is not None else tape.context

    def _call(self, function: Any, index: int, description: Hashable, flags: Hashable, *arrays: Any) -> Any:
        model, vector = self._model, self._optimizer.vectors("weights")[index]
        # A compiled function cannot look at values, as unverified code and the picking of experts may.
        if model.call.need_experts or not (self.compiled.enabled and model.architecture.family.verified):
            return function(model, index, description, flags, None, vector, *arrays)
        shapes = tuple(tuple(array.shape) for array in flatten(arrays[:2])[0])
        ready = self.compiled.get(shapes, function, model, self._stand_in(index), description, flags)
        return ready(model.blocks[index].arrays, vector, *arrays)

    def _stand_in(self, index: int) -> int:
        """The first block of its kind, whose compiled functions serve it too."""
        if index not in self._stand_ins:
            parameters, block = self._model.trained.parameters, self._model.blocks[index]
            kind = block.kind, tuple(parameters.scales[index].items()), tuple(parameters.shapes[index].items())
            self._stand_ins[index] = self._firsts.setdefault(kind, index)
        return self._stand_ins[index]


def _is_float(array: mx.array) -> bool:
    return mx.issubdtype(array.dtype, mx.floating)


def _run(
    model: MlxModel, index: int, description: Hashable, vector: mx.array, inputs: list[mx.array], context: Context,
    known: Arrays | None,
) -> tuple[Any, Arrays]:  # fmt: skip
    args, kwargs = unflatten(inputs, description)
    result, outputs = model.run(index, vector, context, known, args, kwargs)
    if not model.architecture.family.verified and isinstance(result, mx.array):
        result = result.astype(inputs[0].dtype)
    found = flatten(result)[0][0].dtype
    assert found == inputs[0].dtype, f"a block turned {inputs[0].dtype} into {found}"
    return (result, [cache["shared"] for cache in sharing_caches(args, kwargs)]), outputs


def _forward(
    model: MlxModel, index: int, description: Hashable, flags: tuple[bool, bool], frozen: list[mx.array] | None,
    vector: mx.array, inputs: list[mx.array], context: Context,
) -> tuple[Any, Arrays]:  # fmt: skip
    gives_output, keeps = flags
    with model.blocks[index].holding(frozen):
        result, outputs = _run(model, index, description, vector, inputs, context, None)
    kept = list(outputs.items())[: None if model.architecture.blocks[index].reads_last_output else -1]
    return result if gives_output else None, dict(kept) if keeps else {}


def _backward(
    model: MlxModel, index: int, description: Hashable, flags: tuple[tuple[int, ...], ...],
    frozen: list[mx.array] | None, vector: mx.array, inputs: list[mx.array], context: Context, kept: Arrays,
    grads: list[mx.array],
) -> list[mx.array]:  # fmt: skip
    varied, used = flags

    def block(vector: mx.array, *varying: mx.array) -> list[mx.array]:
        given = dict(enumerate(inputs)) | dict(zip(varied, varying))
        outputs = flatten(_run(model, index, description, vector, list(given.values()), context, kept)[0])[0]
        return [outputs[number] for number in used]

    with model.blocks[index].holding(frozen):
        return mx.vjp(block, [vector, *(inputs[number] for number in varied)], grads)[1]
