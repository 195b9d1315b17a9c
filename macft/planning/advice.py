"""Telling the user what would fit: the longest sequence, and the smallest changes to a run that does not fit."""

import math
from bisect import bisect_left
from dataclasses import replace

from macft.adapters.adapter import adapted_modules
from macft.backends.devices import Device
from macft.files import readable
from macft.models.weights.store import choose_bits
from macft.planning.planner import Plan, make_plan
from macft.planning.workload import Workload
from macft.recipe import Machine, Recipe

_LENGTH_STEP = 16
_IMAGE_SIZES = (2048, 1536, 1024, 768, 512, 384, 256)
_MEMORY_SETTINGS = ("micro_batch_tokens", "recompute", "loss_chunk", "offload")


def longest_that_fits(plan: Plan, machine: Machine, workload: Workload | None = None) -> int:
    """Returns the most tokens that one example may have, up to the model's context, or 0 if no length fits."""
    changed = workload or plan.workload
    if machine.stream == "auto" and plan.fits and not plan.runtime.stream:
        machine = machine.model_copy(update={"stream": False})  # A run that needs no streaming is not advised to.
    context = changed.spec.max_position_embeddings
    lengths = [*range(_LENGTH_STEP, context, _LENGTH_STEP), context]

    def is_too_long(length: int) -> bool:
        return not _fits(changed.one_example(length), plan.device, machine)

    count_that_fit = bisect_left(lengths, True, key=is_too_long)
    return lengths[count_that_fit - 1] if count_that_fit else 0


def changes_that_fit(plan: Plan, recipe: Recipe) -> list[str]:
    """Lists settings, as typed on the command line, of which any one would make the run fit."""
    workload = plan.workload
    device = plan.device
    automatic = Machine(stream=recipe.machine.stream)
    pinned = [key for key in _MEMORY_SETTINGS if getattr(recipe.machine, key) != "auto"]
    if pinned and _fits(workload, device, automatic):
        return [" ".join(f"machine.{key}=auto" for key in pinned)]
    if workload.fully_trained_layers:
        return _for_images(workload, device, automatic, recipe) + _instead_of_full_tuning(plan, recipe)

    quantized = _with_fewer_bits(workload)
    changes = _for_images(workload, device, automatic, recipe)
    for alternatives in (quantized, _with_lower_ranks(workload, recipe)):
        mildest = next((name for name, changed in alternatives.items() if _fits(changed, device, automatic)), None)
        if mildest:
            changes.append(mildest)
    if device.dtype == "float32" and _fits(workload, replace(device, dtype="bfloat16"), automatic):
        changes.append("machine.dtype=bfloat16")

    # A row is of no use without its image.
    shortest_length = workload.image_work.most_tokens if workload.image_work else 0
    length = longest_that_fits(plan, automatic)
    if length > shortest_length:
        changes.append(f"data.max_length={length}")
    elif quantized and not changes:  # No single change is enough, so two are tried together.
        fewest_bits = list(quantized)[-1]
        length = longest_that_fits(plan, automatic, quantized[fewest_bits])
        if length > shortest_length:
            changes.append(f"{fewest_bits} with data.max_length={length}")

    if automatic.stream != "auto" and _fits(workload, device, Machine()):
        changes.insert(0, "machine.stream=auto")
    return changes


def _fits(workload: Workload, device: Device, machine: Machine) -> bool:
    return make_plan(workload, device, machine).fits


def _for_images(workload: Workload, device: Device, machine: Machine, recipe: Recipe) -> list[str]:
    """Lists the largest `data.image_size` that fits, and `lora.vision=false` if that would."""
    image_work = workload.image_work
    if not image_work:
        return []
    changes = []
    for size in _IMAGE_SIZES:
        smaller = image_work.resized(size)
        if smaller:
            changed = replace(workload, image_work=smaller, examples=smaller.shortened(workload.examples))
            if _fits(changed, device, machine):
                changes.append(f"data.image_size={size}")
                break
    if image_work.is_trained and not recipe.lora.init:
        in_text_model = workload.trained_parameters - image_work.trained_parameters
        frozen = replace(workload, image_work=replace(image_work, trained_parameters=0))
        if _fits(replace(frozen, trained_parameters=in_text_model), device, machine):
            changes.append("lora.vision=false")
    return changes


def _with_fewer_bits(workload: Workload) -> dict[str, Workload]:
    if workload.spec.stored_bits:
        return {}
    present_bits = workload.bits or 16
    return {f"quantize={bits}": replace(workload, bits=bits) for bits in (8, 4) if bits < present_bits}


def _with_lower_ranks(workload: Workload, recipe: Recipe) -> dict[str, Workload]:
    if recipe.lora.init:  # That adapter fixes the rank.
        return {}
    alternatives = {}
    for divisor in (2, 4):
        rank = recipe.lora.rank // divisor
        if rank:
            parameters = workload.trained_parameters // divisor
            alternatives[f"lora.rank={rank}"] = replace(workload, trained_parameters=parameters)
    return alternatives


def _instead_of_full_tuning(plan: Plan, recipe: Recipe) -> list[str]:
    workload = plan.workload
    spec = workload.spec
    changes = []

    lora_parameters = 0
    for *experts, out_features, in_features in adapted_modules(spec, recipe.lora).values():
        lora_parameters += math.prod(experts) * recipe.lora.rank * (out_features + in_features)
    bits = choose_bits(spec, "auto")
    with_lora = replace(workload, trained_parameters=lora_parameters, fully_trained_layers=(), bits=bits)
    if _fits(with_lora, plan.device, Machine()):
        changes.append("method=lora")

    def is_too_many(count: int) -> bool:
        share = count / len(workload.fully_trained_layers)
        last_layers = replace(
            workload,
            trained_parameters=int(workload.trained_parameters * share),
            trained_layer_count=count,
            fully_trained_layers=tuple(range(spec.num_hidden_layers))[-count:],
        )
        return not _fits(last_layers, plan.device, Machine())

    most_layers = bisect_left(range(1, len(workload.fully_trained_layers)), True, key=is_too_many)
    if most_layers:
        changes.append(f"lora.layers={most_layers}")
    return changes


def does_not_fit_message(plan: Plan, recipe: Recipe) -> str:
    return (
        f"This does not fit: it needs {readable(plan.footprint.total)}, of which {readable(plan.footprint.weights)} "
        f"is weights, and the budget on {plan.device.description} is {readable(plan.device.budget)}. "
        + advice_sentence(changes_that_fit(plan, recipe))
    )


def advice_sentence(changes: list[str]) -> str:
    if not changes:
        return "It needs a smaller model, or more memory."
    return f"Any of these would fit: {'; '.join(changes)}."


def streaming_notice(plan: Plan) -> str:
    message = f"{plan.runtime.stream} of the {len(plan.workload.layers)} blocks are read from disk in each pass."
    if plan.may_stream:
        return f"The model does not fit in {readable(plan.device.budget)}, so {message}"
    return message
