"""Whether mlx-lm uses a model's blocks in the way that macft's tape counts on."""

from typing import Any

import mlx.core as mx

from macft.backends.mlx import library, losses
from macft.backends.mlx.model import MlxModel
from macft.backends.mlx.trees import flatten, unflatten
from macft.data.batching.batches import MicroBatch
from macft.data.batching.objectives import LogitScaling


def find_fault(model: MlxModel, vectors: list[mx.array], batch: MicroBatch) -> str | None:
    if name := library.rewritten_tensor(model.load_spec.weights):
        return f"mlx-lm changes its tensor {name} in a way that macft does not know"
    context = model.context(batch)
    make_inputs, results = model.inputs(batch, context), []

    def record(index: int, args: Any, kwargs: Any) -> Any:
        results.append(flatten(model.run_alone(index, vectors[index], context, args, kwargs)[0]))
        return unflatten(*results[-1])

    hidden = model.hidden(make_inputs(), context, record).astype(mx.float32)
    if len(results) != len(model.blocks):
        return "mlx-lm does not call each of its blocks once"
    if not model.architecture.family.verified:  # A verified family's head is macft's own, whatever mlx-lm's does.
        logits = model.hidden(make_inputs(), context, lambda index, *_: unflatten(*results[index]), model.whole)
        expected = losses.finished_logits(LogitScaling.of(model.architecture), hidden)
        if not mx.allclose(logits.astype(mx.float32), expected, 0.02, 1e-3):
            return "it scales or caps its logits in a way that macft does not know"

    # Each block's result is replaced with NaN, which shows in anything that is computed from it.
    handed: dict[int, mx.array] = {}
    is_clean = [mx.array(True)]

    def poison(index: int, args: Any, kwargs: Any) -> Any:
        given = flatten((args, kwargs))[0]
        is_clean.extend(~mx.isnan(array).any() for array in given if id(array) not in handed)
        arrays, description = results[index]
        result = unflatten(arrays if index == len(results) - 1 else [array * mx.nan for array in arrays], description)
        handed.update((id(array), array) for array in flatten(result)[0])
        return result

    is_clean.append(~mx.isnan(model.hidden(make_inputs(), context, poison)).any())

    def watch(index: int, args: Any, kwargs: Any) -> Any:  # The same handle may have been assigned to.
        if index:
            is_clean.append(mx.array_equal(flatten((args, kwargs))[0][0], results[index - 1][0][0]))
        return unflatten(*results[index])

    model.hidden(make_inputs(), context, watch)
    return None if mx.stack(is_clean).all() else "mlx-lm computes between its blocks, where macft takes no gradient"
