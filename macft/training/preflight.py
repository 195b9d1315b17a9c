"""What is settled before a run loads its model: what it reads, that its plan fits, and that the disk has room."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from macft.backends.autotune import tuned
from macft.backends.devices import Device
from macft.backends.process_group import ProcessGroup, all_gather
from macft.backends.self_check.verdict import prove
from macft.checksums import checksum
from macft.data.reading.rows import Row
from macft.data.reading.sources import local_files
from macft.errors import MacftError, listing
from macft.files import readable
from macft.models.base import BaseModel
from macft.models.hub import download_folder
from macft.models.weights import quantized_cache
from macft.models.weights.tensor_files import FLOATS
from macft.notices import notice, say
from macft.ownership.outputs import is_same
from macft.ownership.run_outputs import checkpoint_folders
from macft.planning.advice import refusal, streaming_notice
from macft.planning.duration import in_words, run_seconds
from macft.planning.planner import Plan
from macft.planning.rates import measured_rates
from macft.recipe import SCORERS, Recipe
from macft.runs import checkpoints
from macft.runs.folder import REWARD_COLUMNS, RunFolder
from macft.training.setup import Setup

_OPERATIONS_WORTH_TIMING = 5e13  # Ten minutes on a CPU.


def input_paths(recipe: Recipe) -> list[Path]:
    assert recipe.output
    if recipe.lora.init and is_same(Path(recipe.lora.init), Path(recipe.output)):
        raise MacftError("lora.init is the run in output, which training would replace. Choose another output.")
    folders = [Path(name) for name in (recipe.model, recipe.lora.init) if name and Path(name).is_dir()]
    named = (recipe.data.train, recipe.data.valid, recipe.data.chat_template)
    # A model's files may be links into the run.
    return [*folders, *(path for folder in folders for path in folder.iterdir() if path.is_symlink())] + [
        path for source in named for path in local_files(source)
    ]


def data_fingerprints(setup: Setup) -> dict[str, str]:
    start, valid = hashlib.sha256(), setup.dataset.valid
    for name, value in sorted(setup.init.adapter.tensors.items()) if setup.init else []:
        start.update(name.encode() + value.tobytes())
    data = {"data.train": setup.dataset.train.fingerprint(), "data.valid": valid.fingerprint() if valid else ""}
    if rows := _rows_for_functions(setup):
        data[REWARD_COLUMNS] = checksum(*(json.dumps(row.fields, sort_keys=True, default=str).encode() for row in rows))
    return data | {"data.labels": "\n".join(setup.dataset.labels or ()), "lora.init": start.hexdigest()}


def _rows_for_functions(setup: Setup) -> list[Row]:
    """A reward or scorer of the user's may read columns that give no tokens."""
    recipe, dataset = setup.recipe, setup.dataset
    has_reward = any(name not in SCORERS for name in recipe.reward)
    has_scorer = recipe.train.score not in ("none", *SCORERS)
    splits = [dataset.train if has_reward else None, dataset.valid if has_reward or has_scorer else None]
    numbers = [number for split in splits if split for number in split.rows.tolist()]
    return list(dataset.reading.rows_again(numbers).values()) if numbers else []


def with_choices(setup: Setup, device: Device, folder: RunFolder | None, group: ProcessGroup) -> Device:
    """A run goes on with the choices that it began with. Ranks time nothing, since they must choose alike."""
    machine = setup.recipe.machine
    if not folder or group.size > 1:
        return device
    if folder.record:
        choices = folder.choices_on(device)
        chosen = replace(device, **choices if machine.dtype == "auto" else choices | {"dtype": device.dtype})
    else:
        chosen = tuned(device, setup.model.architecture, setup.bits, may_change_dtype=machine.dtype == "auto")
    return replace(chosen, fallback_dtype=device.dtype) if chosen.dtype != device.dtype else chosen


def proven_plan(recipe: Recipe, setup: Setup, device: Device, group: ProcessGroup) -> Plan:
    plan = setup.plan(device, group)
    runtime, proven = plan.runtime, plan.device
    if plan.fits:
        proven = prove(proven, compiles=runtime.compile, records=runtime.graphs, streams=runtime.stream > 0)
    if all_gather(group, proven != plan.device).any():
        return proven_plan(recipe, setup, proven, group)
    if (short := np.flatnonzero(all_gather(group, not plan.fits))).size:
        raise MacftError(f"This does not fit on rank {short[0]}." if plan.fits else refusal(plan, recipe))
    return plan


def announce(setup: Setup, plan: Plan, group: ProcessGroup) -> None:
    device, work = plan.device, plan.work
    ranks = f", on {group.size} ranks" if group.size > 1 else ""
    say(
        f"Training with {device.backend} on {device.name} ({device.description}) in {device.dtype}{ranks}: "
        f"{f'{setup.bits}-bit' if setup.bits else 'unquantized'} weights, {work.trained_parameters:,} trainable "
        f"parameters, {setup.steps:,} steps. "
        f"Estimated peak memory: {readable(plan.footprint.total)} of {readable(device.budget)}."
    )
    if work.is_pipeline_parallel:
        counts, streamed = all_gather(group, len(work.layers), plan.runtime.stream).T.tolist()
        reading = f", and stream {listing(streamed)} of them from disk" if any(streamed) else ""
        say(f"The model is split by layers: the ranks have {listing(counts)} layers{reading}.")
    elif plan.runtime.stream:
        notice(streaming_notice(plan))
    operations = 4 * work.architecture.active_parameters * work.total_tokens
    may_be_long = not group.rank and (operations > _OPERATIONS_WORTH_TIMING or plan.runtime.stream)
    if may_be_long and (rates := measured_rates(plan, setup.model.files)):
        say(f"The run should take about {in_words(run_seconds(plan, rates))}.")


def disk_needs(
    model: BaseModel, plan: Plan, output: Path | None, *, is_here: bool = True
) -> list[tuple[Path, int, str]]:
    """Beyond what is there already, unless the plan is for another machine."""
    architecture, work, needs = model.architecture, plan.work, []
    if model.files.needs_download() or not is_here:
        packed = architecture.stored_bits
        width = (packed + 0.5) / 8 if packed else FLOATS.get(architecture.stored_dtype, FLOATS["float32"]).itemsize
        needs.append((download_folder(), int(architecture.parameters * width), "the download"))
    is_cached = architecture.parameters >= quantized_cache.FROM_PARAMETERS or plan.runtime.stream
    if work.bits and is_cached and not architecture.stored_bits:
        blocks = quantized_cache.missing(model.name, work.bits, work.layers) if is_here else work.layers
        size = sum(architecture.blocks[index].parameters for index in blocks) * (work.bits + 0.5) / 8
        needs.append((quantized_cache.root(), int(size), "the quantized weights"))
    if output:
        to_come = max(1, min(len(work.usual_steps), checkpoints.KEPT + 2) - is_here * len(checkpoint_folders(output)))
        needs.append((output, 4 * work.trained_parameters * (3 * to_come + 1), "checkpoints"))
    return needs
