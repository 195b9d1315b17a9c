"""The steps of quantizing a merged model: round each matrix by its inputs, and then tune all the scales together."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from macft.adapters.adapter import A, Adapter, B
from macft.backends.choice import choose_device
from macft.backends.self_check.runner import self_checked
from macft.convert.merging import changed_tensors, merged_block, merged_tower_tensor
from macft.convert.quantizing.grid import Grid
from macft.convert.quantizing.steps import deal_steps
from macft.convert.quantizing.store import RoundedMatrices, scratch_bytes
from macft.convert.quantizing.teacher import Teacher
from macft.convert.quantizing.tuning import ScaleTuner
from macft.convert.request import ExportRequest
from macft.convert.streamed_engine import streamed_engine
from macft.convert.tower import adapted_tower_modules
from macft.models.spec import ModelSpec
from macft.models.weights.packed_formats import StoredWeight
from macft.models.weights.quantization import Weight
from macft.models.weights.store import Weights
from macft.notices import say
from macft.planning.duration import format_duration


def calibration_disk_bytes(request: ExportRequest, grids: Mapping[str, Grid]) -> int:
    """Returns the disk space that `calibrated` needs until it ends."""
    return sum(scratch_bytes(request.base.stored[name].shape, grid) for name, grid in grids.items())


@contextmanager
def calibrated(request: ExportRequest, grids: Mapping[str, Grid], draft_folder: Path) -> Iterator[ExportRequest]:
    """Yields the request with its `rounded` matrices, which lie in the draft folder until the block ends.

    `grids` has the matrices to round, by their weights' names.
    """
    if not grids:
        yield request
        return
    with TemporaryDirectory(prefix="rounded-", dir=draft_folder) as folder:
        rounded = RoundedMatrices(Path(folder), grids)
        _round_and_tune(request, rounded)
        yield replace(request, rounded=rounded)


def _round_and_tune(request: ExportRequest, rounded: RoundedMatrices) -> None:
    assert request.calibration
    started_at = time.monotonic()
    source = request.source
    steps = deal_steps(request.calibration)
    device = self_checked(choose_device(request.machine).suited_to(source.model.spec), streams=True)
    say(
        f"Calibrating the {request.bits}-bit weights on {len(steps.examples.tokens):,} tokens, on {device.description}."
    )

    with closing(streamed_engine(source.model.weights(source.bits), source.adapter, device)) as engine:
        top_tokens = Teacher(engine, request, steps, rounded).run()
        device = engine.device  # It has a wider dtype if float16 has overflowed.

    student_weights = _student_weights(request, rounded)
    with closing(streamed_engine(student_weights, _idle_adapter(student_weights.spec), device)) as engine:
        before, after = ScaleTuner(engine, rounded.matrices, steps, top_tokens).tune()

    outcome = f"{before:.2g} after rounding"
    if after < before:
        outcome += f", and {after:.2g} after tuning the scales"
    say(f"Calibrated in {format_duration(time.monotonic() - started_at)}. The KL divergence is {outcome}.")


def _student_weights(request: ExportRequest, rounded: RoundedMatrices) -> Weights:
    """Returns the merged model, with the rounded matrices as they are each time that they are read."""
    base = request.base
    replaced = {name: matrix.as_stored_weight() for name, matrix in rounded.matrices.items()}
    for name, index in changed_tensors(base.spec, request.source.adapter).items():
        if name not in rounded:
            replaced[name] = StoredWeight(base.stored[name].shape, partial(_read_merged, request, index, name))
    for module in adapted_tower_modules(request.source):
        name = f"{module}.weight"
        replaced[name] = StoredWeight(base.stored[name].shape, partial(_read_merged_tower, request, name))
    return base.as_stored.with_changes(replace(base.spec, replaced_weights=replaced), replaced)


def _read_merged(request: ExportRequest, index: int, name: str, _rows: np.ndarray | None) -> Weight:
    """Reads a tuned tensor that the format leaves in floats."""
    block = merged_block(request.base, request.source.adapter, index)
    return next(merged.whole() for other_name, merged in block if other_name == name)


def _read_merged_tower(request: ExportRequest, name: str, _rows: np.ndarray | None) -> Weight:
    return merged_tower_tensor(request, name)


def _idle_adapter(spec: ModelSpec) -> Adapter:
    """Returns a LoRA of zeros on the first block, since a backward pass goes down only as far as the lowest LoRA."""
    block = spec.blocks[0]
    tensors = {}
    scales = {}
    for path, (*experts, outputs, inputs) in (block.linears | block.fused_experts).items():
        module = f"{block.prefix}.{path}"
        tensors[f"{module}.{A}"] = np.zeros((*experts, 1, inputs), np.float32)
        tensors[f"{module}.{B}"] = np.zeros((*experts, outputs, 1), np.float32)
        scales[module] = 1.0
    return Adapter(tensors, scales)
