"""The checks before a run loads its model: what it reads, that its plan fits, and that the disk has space."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from macft.backends.autotune import autotune, autotune_experts
from macft.backends.devices import Device
from macft.backends.process_group import ProcessGroup, all_gather, broadcast
from macft.backends.self_check.runner import self_checked
from macft.checksums import checksum
from macft.data.examples import Examples
from macft.data.images.references import is_picture
from macft.data.reading.sources import local_files
from macft.errors import MacftError, listing
from macft.files import readable
from macft.inference.teacher.plan import TeacherPlan
from macft.models.base import BaseModel
from macft.models.hub import download_folder
from macft.models.spec import ModelSpec
from macft.models.weights import quantized_cache
from macft.models.weights.tensor_files import FLOATS
from macft.notices import notice, say
from macft.ownership.outputs import is_same
from macft.ownership.run_outputs import checkpoint_folders
from macft.planning.advice import does_not_fit_message, streaming_notice
from macft.planning.duration import format_duration, run_seconds
from macft.planning.planner import Plan
from macft.planning.rates import measured_rates
from macft.planning.workload import expert_lora_size
from macft.recipe import Recipe
from macft.recipe_values import SCORERS
from macft.runs import checkpoints
from macft.runs.folder import RunFolder, has_teacher_logits
from macft.runs.layout import REWARD_COLUMNS
from macft.runtime import feature_store
from macft.training.setup import Setup

# With a frozen base, the forward and the backward pass each take two operations for a parameter and a token.
_OPERATIONS_PER_PARAMETER_AND_TOKEN = 4
_OPERATIONS_WORTH_TIMING = 5e13  # Ten minutes on a CPU.
# Quantization adds this to each weight, for its group's scale and bias.
_QUANTIZATION_OVERHEAD_BITS = 0.5
_FLOAT32_BYTES = 4


def input_paths(recipe: Recipe) -> list[Path]:
    """Returns the local files and folders that a run reads, none of which its output may replace."""
    assert recipe.output
    for key, name in (("lora.init", recipe.lora.init), ("teacher", recipe.teacher)):
        if name and is_same(Path(name), Path(recipe.output)):
            raise MacftError(f"{key} is the run in output, which training would replace. Choose another output.")
    folders = []
    for name in (recipe.model, recipe.lora.init, recipe.teacher):
        if name and Path(name).is_dir():
            folders.append(Path(name))

    paths = list(folders)
    for folder in folders:
        # A model's files may be links into the run.
        paths += [path for path in folder.iterdir() if path.is_symlink()]
    for source in (recipe.data.train, recipe.data.valid, recipe.data.chat_template):
        paths += local_files(source)
    return paths


def data_fingerprints(setup: Setup) -> dict[str, str]:
    """Returns a fingerprint of each input but the base model. A run resumes only if they are all unchanged."""
    dataset = setup.dataset
    fingerprints = {
        "data.train": _examples_fingerprint(setup, dataset.train),
        "data.valid": _examples_fingerprint(setup, dataset.valid) if dataset.valid else "",
    }

    # A reward or scorer of the user's may read columns that give no tokens.
    has_custom_scorer = setup.recipe.train.score not in ("none", *SCORERS)
    if (setup.has_custom_reward or has_custom_scorer) and setup.source_rows:
        rows = setup.source_rows.values()
        encoded_rows = [json.dumps(row.fields, sort_keys=True, default=_cell_as_text).encode() for row in rows]
        fingerprints[REWARD_COLUMNS] = checksum(*encoded_rows)

    fingerprints["data.labels"] = "\n".join(dataset.labels or ())
    init_digest = hashlib.sha256()
    if setup.lora_init:
        for name, tensor in sorted(setup.lora_init.adapter.tensors.items()):
            init_digest.update(name.encode() + tensor.tobytes())
    fingerprints["lora.init"] = init_digest.hexdigest()
    return fingerprints


def _examples_fingerprint(setup: Setup, examples: Examples) -> str:
    """Also covers where `data.max_length` cuts off generated answers, which are not among the tokens yet."""
    fingerprint = examples.fingerprint()
    if not examples.has_unanswered:
        return fingerprint
    settings = setup.answer_settings
    limits = settings.limits(examples)[examples.is_unanswered]
    if np.all(limits == settings.max_new_tokens):
        return fingerprint
    return checksum(fingerprint.encode(), limits.astype(np.int64).tobytes())


def autotuned_device(setup: Setup, device: Device, folder: RunFolder | None, process_group: ProcessGroup) -> Device:
    """Returns the device with its fastest dtype and kernels. A resumed run keeps the choices that it began with."""
    # Several ranks time nothing, since they must all choose alike.
    if folder is None or process_group.size > 1:
        return device
    may_change_dtype = setup.recipe.machine.dtype == "auto"
    if folder.record:
        choices = folder.autotuned_choices(device)
        if not may_change_dtype:
            choices["dtype"] = device.dtype
        autotuned = replace(device, **choices)
    else:
        autotuned = autotune(device, setup.model.spec, setup.bits, may_change_dtype=may_change_dtype)
        autotuned = _with_faster_experts(setup, autotuned)
    if autotuned.dtype != device.dtype:
        return replace(autotuned, fallback_dtype=device.dtype)
    return autotuned


def _with_faster_experts(setup: Setup, device: Device) -> Device:
    recipe = setup.recipe
    examples = setup.dataset.train
    step_tokens = recipe.train.batch_size * len(examples.tokens) // len(examples)
    lora_rank = recipe.lora.rank if expert_lora_size(setup.initial_adapter) else 0
    return autotune_experts(device, setup.model.spec, setup.bits, step_tokens=step_tokens, lora_rank=lora_rank)


def checked_plan(recipe: Recipe, setup: Setup, device: Device, process_group: ProcessGroup) -> Plan:
    """Returns a plan that fits on every rank, and whose fast paths have passed their self-checks on the device."""
    while True:
        plan = setup.plan(device, process_group)
        if not plan.fits and not device.groups_experts:  # The grouped product is slower here, but needs less memory.
            plan = setup.plan(replace(device, groups_experts=True), process_group)
        device = plan.device
        if plan.fits:
            runtime = plan.runtime
            device = self_checked(
                device, compiles=runtime.compile, cuda_graphs=runtime.cuda_graphs, streams=runtime.stream > 0
            )
        # A fast path that fails its check is turned off, which may change the memory that the run needs.
        must_plan_again = all_gather(process_group, device != plan.device).any()
        if not must_plan_again:
            break

    ranks_without_room = np.flatnonzero(all_gather(process_group, not plan.fits))
    if not plan.fits:
        raise MacftError(does_not_fit_message(plan, recipe))
    if ranks_without_room.size:
        raise MacftError(f"This does not fit on rank {ranks_without_room[0]}.")
    return plan


def announce_plan(setup: Setup, plan: Plan, process_group: ProcessGroup) -> None:
    """Tells the user where the run will train, with how much memory and, if it may be long, for how long."""
    device = plan.device
    workload = plan.workload
    hardware = f"{device.backend} on {device.name} ({device.description}) in {device.dtype}"
    if process_group.size > 1:
        hardware += f", on {process_group.size} ranks"
    quantization = f"{setup.bits}-bit" if setup.bits else "unquantized"
    say(
        f"Training with {hardware}: {quantization} weights, "
        f"{workload.trained_parameters:,} trainable parameters, {setup.steps:,} steps. "
        f"Estimated peak memory: {readable(plan.footprint.total)} of {readable(device.budget)}."
    )

    if workload.is_pipeline_parallel:
        counts_by_rank = all_gather(process_group, len(workload.layers), plan.runtime.stream)
        layer_counts, streamed_counts = counts_by_rank.T.tolist()
        message = f"The model is split by layers: the ranks have {listing(layer_counts)} layers"
        if any(streamed_counts):
            message += f", and stream {listing(streamed_counts)} of them from disk"
        say(f"{message}.")
    elif plan.runtime.stream:
        notice(streaming_notice(plan))

    operations = _OPERATIONS_PER_PARAMETER_AND_TOKEN * workload.spec.active_parameters * workload.total_tokens
    if workload.image_work:
        operations += workload.image_work.operations
    may_be_long = operations > _OPERATIONS_WORTH_TIMING or plan.runtime.stream > 0
    if may_be_long and process_group.rank == 0:
        rates = measured_rates(plan, setup.model.files)
        if rates:
            say(f"The run should take about {format_duration(run_seconds(plan, rates))}.")


class DiskNeed(NamedTuple):
    """Space that a run will take in a folder."""

    folder: Path
    size: int
    """In bytes."""
    purpose: str


def disk_needs(model: BaseModel, plan: Plan, output: Path | None, *, is_here: bool = True) -> list[DiskNeed]:
    """Returns the disk space that a run needs. If it is to run on this machine, what is on disk already is left out."""
    spec = model.spec
    workload = plan.workload
    needs = []
    if model.files.needs_download() or not is_here:
        needs.append(DiskNeed(download_folder(), _download_bytes(spec), "the download"))

    uses_cache = spec.parameters >= quantized_cache.FROM_PARAMETERS or plan.runtime.stream
    if workload.bits and uses_cache and not spec.stored_bits:
        layers = list(workload.layers)
        if is_here:
            layers = list(quantized_cache.missing(model.name, workload.bits, workload.layers))
        parameters = sum(spec.blocks[index].parameters for index in layers)
        size = _quantized_bytes(parameters, workload.bits)
        needs.append(DiskNeed(quantized_cache.root(), size, "the quantized weights"))

    # Which features are stored shows only with the tower's weights. The store then checks the space for the others.
    may_be_stored = is_here and feature_store.root().exists()
    image_work = workload.image_work
    if image_work and not image_work.is_trained and not may_be_stored:
        needs.append(DiskNeed(feature_store.root(), image_work.feature_bytes(plan.device), "the images' features"))

    if output:
        # Beside the newest checkpoints there is the best, and the one that is being written.
        checkpoint_count = min(len(workload.typical_steps), checkpoints.NEWEST_KEPT + 2)
        if is_here:
            checkpoint_count -= len(checkpoint_folders(output))
        checkpoint_count = max(1, checkpoint_count)
        adapter_bytes = _FLOAT32_BYTES * workload.trained_parameters
        checkpoint_bytes = len(checkpoints.STATE_PARTS) * adapter_bytes
        needs.append(DiskNeed(output, checkpoint_count * checkpoint_bytes + adapter_bytes, "checkpoints"))
    return needs


def teacher_disk_needs(planned: TeacherPlan, output: Path | None, *, is_here: bool = True) -> list[DiskNeed]:
    """Returns what `disk_needs` does, for a teacher: its download, any quantized weights, and its logits."""
    needs = disk_needs(planned.teacher.model, planned.plan, None, is_here=is_here)
    needs = [need._replace(purpose=f"{need.purpose} of the teacher") for need in needs]
    if output:
        needs.append(DiskNeed(output, planned.logits_bytes, "the teacher's logits"))
    return needs


def check_teacher(
    setup: Setup, device: Device, folder: RunFolder | None, process_group: ProcessGroup
) -> list[DiskNeed]:
    """Refuses a teacher that does not fit, says how long it may take, and returns the disk space that it needs.

    A teacher that has stored some of its work may not have to run at all, so it is checked only if it is loaded.
    """
    if not setup.teacher:
        return []
    has_begun = folder is not None and any(map(has_teacher_logits, (folder.path, folder.output)))
    if broadcast(process_group, has_begun):
        return []
    planned = setup.plan_teacher(device)
    if not planned.plan.fits:
        raise MacftError(planned.does_not_fit_message())

    operations = _OPERATIONS_PER_PARAMETER_AND_TOKEN / 2 * planned.plan.workload.spec.active_parameters * planned.tokens
    may_be_long = operations > _OPERATIONS_WORTH_TIMING or planned.plan.runtime.stream > 0
    if may_be_long and folder:
        rates = measured_rates(planned.plan, setup.teacher.model.files)
        if rates:
            duration = format_duration(planned.seconds(rates, process_group.size))
            say(f"Before that, the teacher should take about {duration}.")
    return teacher_disk_needs(planned, folder.path if folder else None)


def _download_bytes(spec: ModelSpec) -> int:
    tower_parameters = spec.tower_shapes.parameters if spec.vision else 0
    if spec.stored_bits:
        return _quantized_bytes(spec.parameters, spec.stored_bits) + tower_parameters * FLOATS["float16"].itemsize
    dtype = FLOATS.get(spec.stored_dtype, FLOATS["float32"])
    return (spec.parameters + tower_parameters) * dtype.itemsize


def _quantized_bytes(parameters: int, bits: int) -> int:
    return int(parameters * (bits + _QUANTIZATION_OVERHEAD_BITS) / 8)


def _cell_as_text(value: object) -> str:
    """A Pillow image prints its address, which differs in each process. Its content is in the examples' fingerprint."""
    return "image" if is_picture(value) else str(value)
