"""The `lora.*` settings that an adapter named in `lora.init` decides."""

import math

from macft.adapters.adapter import Adapter, adapted_modules, chosen_layers
from macft.adapters.source import Source
from macft.errors import MacftError
from macft.models.architecture import Architecture
from macft.recipe import Lora

Setting = float | bool | str | list[str] | list[int]


def settings_of(adapter: Adapter, architecture: Architecture) -> dict[str, Setting]:
    """As a recipe would give them. Where its modules differ in rank, that of the largest."""
    widest = max(adapter.scales, key=adapter.rank)
    paths_by_layer = {
        index: [path for path in block.linears | block.fused_experts if f"{block.prefix}.{path}" in adapter.scales]
        for index, block in enumerate(architecture.blocks)
    }
    layers = [index for index, paths in paths_by_layer.items() if paths]
    linears = _linears(adapter)
    paths = [path for index in layers for path in paths_by_layer[index] if path in architecture.blocks[index].linears]
    targets: str | list[str] = "all"
    if linears and linears != adapted_modules(architecture, Lora(layers=layers)).keys():
        short_names = list(dict.fromkeys(path.rpartition(".")[2] for path in paths))
        are_enough = _modules_of(architecture, Lora(layers=layers, targets=short_names)) == linears
        targets = short_names if are_enough else list(dict.fromkeys(paths))
    return {
        "rank": adapter.rank(widest),
        "alpha": adapter.scales[widest] * adapter.rank(widest),
        "layers": "all" if len(layers) == architecture.num_layers else layers,
        "targets": targets,
        "experts": any(map(adapter.adapts_experts, adapter.scales)),
    }


def refuse_other_shape(lora: Lora, init: Source) -> None:
    """Refuses a setting that the user gave, and that the adapter does not have."""
    adapter, architecture = init.adapter, init.model.architecture
    if not adapter.scales:
        return
    own = settings_of(adapter, architecture)
    as_adapter = Lora.model_validate({"layers": own["layers"], "targets": own["targets"]})
    agrees = {
        "rank": lambda: lora.rank == own["rank"],
        "alpha": lambda: math.isclose(lora.alpha, float(str(own["alpha"])), rel_tol=1e-6),
        "layers": lambda: chosen_layers(architecture, lora) == chosen_layers(architecture, as_adapter),
        "targets": lambda: lora.targets == own["targets"] or _has_targets(adapter, architecture, as_adapter, lora),
        "experts": lambda: lora.experts == own["experts"],
    }
    for key, is_same in agrees.items():
        if key in lora.model_fields_set and not is_same():
            raise MacftError(
                f"lora.{key} is {_as_typed(getattr(lora, key))}, but the adapter in lora.init has "
                f"{_as_typed(own[key])}, and keeps its shape. Leave that out, or set lora.{key}={_as_typed(own[key])}. "
                "For another shape, export it with --to hf, and train a new adapter on that model."
            )


def _has_targets(adapter: Adapter, architecture: Architecture, as_adapter: Lora, asked: Lora) -> bool:
    in_its_layers = as_adapter.model_copy(update={"targets": asked.targets})
    return adapted_modules(architecture, in_its_layers).keys() == _linears(adapter)


def _modules_of(architecture: Architecture, lora: Lora) -> set[str]:
    """Empty for targets that macft would not choose itself, which another tool may have adapted."""
    try:
        return set(adapted_modules(architecture, lora))
    except MacftError:
        return set()


def _linears(adapter: Adapter) -> set[str]:
    return {module for module in adapter.scales if not adapter.adapts_experts(module)}


def _as_typed(value: Setting) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    return f"{value:g}" if isinstance(value, float) else str(value).lower()
