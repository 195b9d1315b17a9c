"""A whole model for mlx-lm, quantized if asked."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from macft.adapters.source import Source
from macft.convert.format import CHECKED_TOKENS, Library, ModelFormat
from macft.convert.merging import merged_config, merged_tensors
from macft.convert.request import Request
from macft.convert.stops import stop_tokens, write_generation_config
from macft.errors import MacftError
from macft.files import write_json
from macft.models.architecture import Architecture, config_for_mlx
from macft.models.tokenization.loading import has_tokenizer
from macft.models.weights.quantization import BITS, GROUP_SIZE, Quantized, as_float32, dequantize, quantize
from macft.models.weights.store import Weights
from macft.models.weights.tensor_files import FLOATS, write_shards
from macft.notices import notice

MLX_LM = Library("mlx-lm", "mlx")


class MlxFormat(ModelFormat):
    name = "mlx"
    library = MLX_LM
    quantizations: ClassVar[Mapping[str, int]] = {str(bits): bits for bits in BITS}

    def write(self, request: Request, folder: Path) -> None:
        source, architecture, bits = request.source, request.base.architecture, request.quantize
        check_mlx_lm_can_run(source)
        packing: dict[str, Any] = {"group_size": GROUP_SIZE, "bits": bits, "mode": "affine"}

        def tensors() -> Iterator[tuple[str, np.ndarray]]:
            for name, weight in merged_tensors(request):
                own = request.mlx_bits(name, weight.shape[-1]) if weight.shape else None
                dense = request.cast(name, weight) if isinstance(weight, Quantized) else weight
                for mlx_name, values in architecture.mlx_layout.to_mlx(name, np.asarray(dense)):
                    narrow, module = request.cast(name, values), mlx_name.removesuffix(".weight")
                    if own and own != bits:
                        packing[module] = {"group_size": GROUP_SIZE, "bits": own, "mode": "affine"}
                    yield from quantize(narrow, own).tensors(module).items() if own else [(mlx_name, narrow)]
            for index, block in enumerate(architecture.blocks if architecture.family.mlx_wants_unused else ()):
                for name, like in architecture.blocks[0].weights.items():
                    if architecture.is_unused(name, index):
                        yield (
                            architecture.mlx_layout.mlx_name(f"{block.prefix}.{name}"),
                            np.zeros(like.shape, FLOATS[request.dtype]),
                        )

        write_shards(folder, tensors(), "mlx")
        config = merged_config(request, config_for_mlx(architecture)) | (
            {"quantization": packing, "quantization_config": packing} if bits else {}
        )
        if has_tokenizer(source.model.tokenizer_folder) and len(stops := stop_tokens(source)) > 1:
            config["eos_token_id"] = stops
        write_json(folder / "config.json", config)
        request.write_companions(folder)
        write_generation_config(source, folder)

    def stored_weights(self, request: Request, reopened: Source) -> Weights:
        # mlx-lm holds some text models only as part of another, where they have other names.
        written = reopened.model.architecture
        return Weights(
            reopened.model.files, replace(request.base.architecture, stored=written.stored, tied=written.tied)
        )

    def rounded(self, request: Request, name: str, values: np.ndarray) -> np.ndarray:
        shift = np.float32(request.base.architecture.mlx_layout.is_shifted(name))
        stored = (values + shift if shift else values).astype(FLOATS[request.dtype], copy=False)
        bits = request.mlx_bits(name, values.shape[-1])
        return dequantize(quantize(stored, bits)) if bits else as_float32(stored) - shift

    def rounds_as_in_training(self, source: Source, bits: int | None) -> bool:
        return bits == source.bits

    def why_library_cannot_load(self, request: Request) -> str | None:
        return difference_in_the_check(request.source.model.architecture)


def check_mlx_lm_can_run(source: Source) -> None:
    architecture = source.model.architecture
    if not source.has_lm_head:
        raise MacftError(
            "mlx-lm has no classifier head and no encoders. Export to peft or hf; macft predict runs on MLX."
        )
    # The two forms of GELU differ by less than half precision does.
    theirs, ours = (
        str(name).removesuffix("_tanh") for name in (architecture.family.mlx_activation, architecture.activation)
    )
    if architecture.family.mlx_activation and theirs != ours:
        raise MacftError(f"mlx-lm would ignore this model's activation, {architecture.activation}, and answer wrongly.")
    for key, value in architecture.family.mlx_needs:
        if getattr(architecture.config, key) != value:
            raise MacftError(f"mlx-lm would ignore this model's {key}, and answer wrongly.")
    if architecture.logit_cap and architecture.config.model_type == "gemma3_text":
        raise MacftError("mlx-lm would ignore this model's final_logit_softcapping, and answer wrongly.")
    if difference := mlx_lm_difference(architecture):
        notice(f"{difference[0]}, so there its answers differ from macft's and transformers'.")


def mlx_lm_difference(architecture: Architecture) -> tuple[str, int] | None:
    """Where mlx-lm runs a model otherwise than transformers does, and past what length."""
    if architecture.long_after:
        return f"mlx-lm uses longrope's long factors below {architecture.long_after:,} tokens too", 0
    if architecture.rope_parameters(0).get("truncate") is False:
        return "mlx-lm rounds the range over which yarn blends this model's frequencies", 0
    window = architecture.least_window
    if window < architecture.context and not architecture.family.mlx_has_window:
        return f"mlx-lm ignores this model's sliding window, which matters past {window:,} tokens", window
    return None


def difference_in_the_check(architecture: Architecture) -> str | None:
    """Such a difference, if it shows on inputs as short as the check's."""
    difference = mlx_lm_difference(architecture)
    return difference[0] if difference and difference[1] < CHECKED_TOKENS else None
