"""What would fit: the longest sequence, and the smallest changes to a job that does not."""

import math
from bisect import bisect_left
from dataclasses import replace

from macft.adapters.adapter import adapted_modules
from macft.files import readable
from macft.models.weights.store import choose_bits
from macft.planning.planner import Plan, make_plan
from macft.planning.workload import Workload
from macft.recipe import Machine, Recipe


def longest_that_fits(plan: Plan, machine: Machine, work: Workload | None = None) -> int:
    """In tokens, up to the model's context. 0 if none does."""
    load_spec = work or plan.work
    if machine.stream == "auto" and plan.fits and not plan.runtime.stream:
        machine = machine.model_copy(update={"stream": False})
    lengths = sorted({*range(16, load_spec.architecture.context, 16), load_spec.architecture.context})
    count = bisect_left(lengths, True, key=lambda n: not make_plan(load_spec.one_example(n), plan.device, machine).fits)
    return lengths[count - 1] if count else 0


def changes_that_fit(plan: Plan, recipe: Recipe) -> list[str]:
    work, device, free = plan.work, plan.device, Machine(stream=recipe.machine.stream)
    pinned = [
        key
        for key in ("micro_batch_tokens", "recompute", "loss_chunk", "offload")
        if getattr(recipe.machine, key) != "auto"
    ]
    if pinned and make_plan(work, device, free).fits:
        return [" ".join(f"machine.{key}=auto" for key in pinned)]

    if work.whole_layers:
        return _instead_of_full_tuning(plan, recipe)
    changes: dict[str, Workload] = {}
    if not work.architecture.stored_bits:
        changes |= {f"quantize={bits}": replace(work, bits=bits) for bits in (8, 4) if bits < (work.bits or 16)}
    lean_name, lean = next(reversed(changes.items()), ("", work))
    if not recipe.lora.init:
        for divisor in (2, 4):
            if rank := recipe.lora.rank // divisor:
                changes[f"lora.rank={rank}"] = replace(work, trained_parameters=work.trained_parameters // divisor)
    found: dict[str, str] = {}
    if free.stream != "auto" and make_plan(work, device, Machine()).fits:
        found["stream"] = "machine.stream=auto"
    for name, changed in changes.items():
        if make_plan(changed, device, free).fits:
            found.setdefault(name.partition("=")[0], name)
    if device.dtype == "float32" and make_plan(work, replace(device, dtype="bfloat16"), free).fits:
        found["dtype"] = "machine.dtype=bfloat16"
    if length := longest_that_fits(plan, free):
        found["length"] = f"data.max_length={length}"
    elif not found.keys() - {"stream"} and (length := longest_that_fits(plan, free, lean)):
        found["length"] = f"{lean_name} with data.max_length={length}"
    return list(found.values())


def _instead_of_full_tuning(plan: Plan, recipe: Recipe) -> list[str]:
    work, architecture, free = plan.work, plan.work.architecture, Machine()
    shapes = adapted_modules(architecture, recipe.lora).values()
    size = sum(recipe.lora.rank * sum(shape[-2:]) * math.prod(shape[:-2]) for shape in shapes)
    lora = replace(work, trained_parameters=size, whole_layers=(), bits=choose_bits(architecture, "auto"))
    found = ["method=lora"] if make_plan(lora, plan.device, free).fits else []

    def last(count: int) -> Workload:
        layers, share = tuple(range(architecture.num_layers))[-count:], count / len(work.whole_layers)
        return replace(
            work, trained_parameters=int(work.trained_parameters * share), trained_layers=count, whole_layers=layers
        )

    count = bisect_left(
        range(1, len(work.whole_layers)), True, key=lambda n: not make_plan(last(n), plan.device, free).fits
    )
    return found + ([f"lora.layers={count}"] if count else [])


def refusal(plan: Plan, recipe: Recipe) -> str:
    return (
        f"This does not fit: it needs {readable(plan.footprint.total)}, of which {readable(plan.footprint.weights)} "
        f"is weights, and the budget on {plan.device.description} is {readable(plan.device.budget)}. "
        + way_out(changes_that_fit(plan, recipe))
    )


def way_out(changes: list[str]) -> str:
    return f"Any of these would fit: {'; '.join(changes)}." if changes else "It needs a smaller model, or more memory."


def streaming_notice(plan: Plan) -> str:
    why = f"The model does not fit in {readable(plan.device.budget)}, so " if plan.may_stream else ""
    return f"{why}{plan.runtime.stream} of the {len(plan.work.layers)} blocks are read from disk in each pass."
