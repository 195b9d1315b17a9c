"""A whole model for transformers, with its tensors named and laid out as its base's are."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from macft.adapters.adapter import Adapter
from macft.adapters.source import Source
from macft.convert.format import Library, ModelFormat, refuse_wrong
from macft.convert.merging import has_classifier_class, merged_config, merged_tensors, untouched_parts
from macft.convert.request import Request
from macft.convert.stops import write_generation_config
from macft.errors import MacftError, is_importable
from macft.files import write_json
from macft.models.weights.quantization import Quantized
from macft.models.weights.store import Weights
from macft.models.weights.tensor_files import write_shards
from macft.notices import notice


class HfFormat(ModelFormat):
    name = "hf"
    library = Library("transformers", "torch")

    def write(self, request: Request, folder: Path) -> None:
        base, architecture, config = request.base, request.base.architecture, merged_config(request)
        if base.is_mlx and not architecture.family.verified:
            raise MacftError(
                f"mlx-lm may have changed the values of this {architecture.model_type} base, so it cannot go to hf. "
                "Name the original weights with --base MODEL."
            )
        if base.is_mlx and architecture.mlx_layout.is_wrapped:
            notice("This base is mlx-lm's, so the export has only its text part. --base MODEL names the whole one.")

        def tensors() -> Iterator[tuple[str, np.ndarray]]:
            yield from ((name, request.cast(name, weight)) for name, weight in merged_tensors(request))
            for name in untouched_parts(request):
                weight = base.weight(name)
                yield name, request.cast(name, weight) if isinstance(weight, Quantized) else weight

        write_shards(folder, base.layout.publish(tensors()), "pt")
        write_json(folder / "config.json", config)
        request.write_companions(folder)
        if request.source.has_lm_head:
            write_generation_config(request.source, folder)

    def read_back(self, request: Request, folder: Path) -> tuple[Weights, Adapter]:
        weights, adapter = super().read_back(request, folder)
        for name in untouched_parts(request):
            if name not in weights or weights.stored[name].shape != request.base.stored[name].shape:
                refuse_wrong(name)
        return weights, adapter

    def why_library_cannot_load(self, request: Request) -> str | None:
        if request.base.is_mlx and request.source.model.architecture.mlx_layout.is_wrapped:
            return "it has only its text part"
        return why_transformers_cannot_load(request.source)


def why_transformers_cannot_load(source: Source) -> str | None:
    architecture = source.model.architecture
    if source.metadata.labels and not has_classifier_class(architecture):
        return "transformers has no classifier class for it"
    if architecture.model_type == "gemma3n" and not is_importable("timm"):
        return "its vision part needs timm"
    if not source.has_lm_head and not source.metadata.labels:
        return "this encoder has no head"
    return None
