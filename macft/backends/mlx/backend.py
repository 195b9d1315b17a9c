"""MLX as a `Backend`. MLX itself is imported only inside the methods, since it may not be installed."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from macft.backends.backend import Backend, InstallProblem, PairedCheck
from macft.backends.devices import Device, FastPath
from macft.backends.load_spec import LoadSpec
from macft.backends.mlx.memory import MlxMemoryModel
from macft.backends.model_runner import ModelRunner
from macft.backends.process_group import ProcessGroup
from macft.data.examples import Tokens
from macft.models.outputs import ModelOutput
from macft.models.spec import ModelSpec

if TYPE_CHECKING:
    from macft.backends.self_check.operations import Operations
    from macft.backends.tower import Tower

# MLX's own BLAS on Linux does about 2 GFLOP/s, and OpenBLAS some forty times that.
_SLOW_BLAS_FLOPS = 10e9


class MlxBackend(Backend):
    name = "mlx"
    required_modules = ("mlx.core", "mlx_lm")
    model_libraries = ("mlx", "mlx-lm", "transformers")
    memory_model = MlxMemoryModel()
    quantized_matmul = FastPath.QUANTIZED_MATMUL
    always_checked = frozenset({FastPath.QUANTIZED_MATMUL})
    compiles_quickly = True
    compiles_partial_models = True
    has_decoding_step = True

    def _probe(self, device_name: str) -> Device | str:
        from macft.backends.mlx.device import probe

        return probe(device_name)

    def install_problems(self, probes: Mapping[str, Device | str]) -> list[InstallProblem]:
        if sys.platform != "linux" or not isinstance(probes["cpu"], Device):
            return []
        from macft.backends.mlx.device import cpu_matmul_flops

        flops = cpu_matmul_flops()
        if flops >= _SLOW_BLAS_FLOPS:
            return []
        problem = f"MLX's own BLAS on Linux is slow: {flops / 1e9:.1f} GFLOP/s."
        fix = "Install libopenblas0-pthread, and set LD_PRELOAD=libopenblas.so.0 for MLX runs only: it slows torch."
        return [InstallProblem(problem, fix)]

    def model_runner_class(self) -> Callable[[LoadSpec], ModelRunner]:
        from macft.backends.mlx.model_runner import MlxModelRunner

        return MlxModelRunner

    def tower_class(self) -> type[Tower]:
        from macft.backends.mlx.vision.tower import MlxTower

        return MlxTower

    def is_out_of_memory(self, error: Exception) -> bool:
        from macft.backends.mlx.device import is_out_of_memory

        return is_out_of_memory(error)

    def launched_rank(self) -> int | None:
        """`mlx.launch` sets MLX_RANK, or starts the ranks through Open MPI."""
        if "MLX_RANK" in os.environ:
            return int(os.environ["MLX_RANK"])
        if int(os.environ.get("OMPI_COMM_WORLD_SIZE", "1")) > 1:
            return int(os.environ.get("OMPI_COMM_WORLD_RANK", "0"))
        return None

    def join_process_group(self, device: Device) -> ProcessGroup:
        from macft.backends.mlx.process_group import MlxProcessGroup

        return MlxProcessGroup()

    def self_check_operations(self) -> Operations:
        from macft.backends.mlx import checks

        return checks

    def paired_checks(self) -> Mapping[FastPath, PairedCheck]:
        from macft.backends.mlx import checks

        return {FastPath.FUSED_LORA: checks.fused_lora, FastPath.FUSED_GATED_DELTA: checks.gated_delta}

    def gated_delta_timer(self, spec: ModelSpec) -> Callable[[Device], float] | None:
        from macft.backends.mlx.scan_timing import gated_delta_seconds, may_be_fused

        if any(block.recurrence and may_be_fused(block.recurrence) for block in spec.blocks):
            return gated_delta_seconds
        return None

    def reference_outputs(
        self,
        base: Path,
        adapter: Path | None,
        output: ModelOutput,
        labels: list[str] | None,
        sequences: Sequence[np.ndarray],
        vocab_size: int,
    ) -> np.ndarray | None:
        from macft.backends.mlx.reference import mlx_lm_logits

        return mlx_lm_logits(base, adapter, sequences)

    def reference_image_outputs(
        self, base: Path, adapter: Path | None, labels: list[str] | None, tokens: Tokens, vocab_size: int
    ) -> np.ndarray:
        from macft.backends.mlx.vision_reference import mlx_vlm_logits

        (image,) = tokens.images
        return mlx_vlm_logits(base, tokens.ids, image.pixel_inputs())
