"""Scores each example once with the initial weights, so that DPO and its kin hold no reference model in training."""

from dataclasses import replace

import numpy as np

from macft.adapters.adapter import Tensors
from macft.backends.process_group import broadcast, broadcast_tensors
from macft.data.examples import Examples
from macft.models.weights.tensor_files import read_tensors, write_tensors
from macft.notices import say
from macft.runs.folder import RunFolder
from macft.runs.layout import REFERENCE
from macft.runtime.engine import Engine
from macft.training.setup import Setup


def with_reference_scores(setup: Setup, engine: Engine, folder: RunFolder | None) -> tuple[Examples, Examples | None]:
    """Returns the training and validation examples, with `Examples.reference` set if the task needs it.

    The engine must still hold the initial weights. A resumed run reads the scores from its folder.
    """
    dataset = setup.dataset
    if not dataset.task.has_reference:
        return dataset.train, dataset.valid

    # A run scores only the examples that it reaches. The others get 0.
    reached_indices = setup.order.reached(setup.steps).indices.tolist()
    scores = _stored_scores(setup, engine, folder, reached_indices)
    if scores is None:
        say("Computing the reference model's log-probabilities.")
        scores = {"train": dataset.task.reference(engine, dataset.train, reached_indices).astype(np.float32)}
        if dataset.valid is not None:
            scores["valid"] = dataset.task.reference(engine, dataset.valid).astype(np.float32)
        if folder:
            with folder.staged(REFERENCE) as draft:
                write_tensors(draft, scores)

    train = replace(dataset.train, reference=scores["train"])
    if dataset.valid is None:
        return train, None
    return train, replace(dataset.valid, reference=scores["valid"])


def _stored_scores(setup: Setup, engine: Engine, folder: RunFolder | None, reached: list[int]) -> Tensors | None:
    """Gives every rank the scores in the run folder, by split, if they cover the examples in `reached`."""
    split_names = ["train"]
    if setup.dataset.valid is not None:
        split_names.append("valid")

    scores: Tensors = {}
    if folder and (folder.path / REFERENCE).is_file():
        stored = read_tensors(folder.path / REFERENCE)
        # An extended run may reach examples that were not scored.
        if stored and stored["train"][reached].all():
            scores = {name: stored[name] for name in split_names}

    shapes = broadcast(engine.process_group, {name: values.shape for name, values in scores.items()})
    if not shapes:
        return None
    if not scores:
        scores = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    return broadcast_tensors(engine.process_group, scores)
