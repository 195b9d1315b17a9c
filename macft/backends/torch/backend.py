"""PyTorch as a `Backend`. torch itself is imported only inside the methods, since a Mac does not install it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from macft.backends.backend import Backend, InstallProblem, PairedCheck, TimedExperts
from macft.backends.devices import Device, FastPath, UnusableDevice
from macft.backends.load_spec import LoadSpec
from macft.backends.model_runner import ModelRunner
from macft.backends.process_group import ProcessGroup
from macft.backends.torch.memory import TorchMemoryModel
from macft.data.examples import Tokens
from macft.errors import MacftError
from macft.models.outputs import ModelOutput

if TYPE_CHECKING:
    from macft.backends.self_check.operations import Operations
    from macft.backends.tower import Tower


class TorchBackend(Backend):
    name = "torch"
    required_modules = ("torch",)
    model_libraries = ("torch", "transformers")
    memory_model = TorchMemoryModel()
    quantized_matmul = FastPath.TRITON
    compiles_quickly = False
    compiles_partial_models = False

    def _probe(self, device_name: str) -> Device | str:
        from macft.backends.torch.device import probe

        return probe(device_name)

    def install_problems(self, probes: Mapping[str, Device | str]) -> list[InstallProblem]:
        cuda = probes["cuda"]
        if isinstance(cuda, Device):
            return []
        is_cpu_build = "built without CUDA" in cuda
        if sys.platform == "win32" and is_cpu_build:
            fix = "With an NVIDIA card, install the CUDA build that pytorch.org's page Get Started names for Windows."
            return [InstallProblem("On Windows, pip's torch has no CUDA, so macft runs on the CPU.", fix)]
        if not isinstance(cuda, UnusableDevice):
            return []
        if is_cpu_build:
            fix = "Install the CUDA build of torch that pytorch.org's page Get Started names."
        else:
            fix = (
                "nvidia-smi shows what uses the card, and the newest CUDA that its driver supports. Free the card, "
                "update the driver, or install a build of torch for that CUDA and that card."
            )
        return [InstallProblem(f"An NVIDIA card is there, but {cuda}.", fix)]

    def model_runner_class(self) -> Callable[[LoadSpec], ModelRunner]:
        from macft.backends.torch.model_runner import TorchModelRunner

        return TorchModelRunner

    def tower_class(self) -> type[Tower]:
        from macft.backends.torch.tower import TorchTower

        return TorchTower

    def is_out_of_memory(self, error: Exception) -> bool:
        from macft.backends.torch.device import is_out_of_memory

        return is_out_of_memory(error)

    def launched_rank(self) -> int | None:
        """torchrun sets WORLD_SIZE and RANK."""
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ:
            return int(os.environ["RANK"])
        return None

    def join_process_group(self, device: Device) -> ProcessGroup:
        from macft.backends.torch.process_group import TorchProcessGroup

        return TorchProcessGroup(device)

    def budget_among_ranks(self, device: Device, group: ProcessGroup) -> int:
        """NCCL has taken its buffers by then, outside torch's allocator. Ranks on one card divide what is left."""
        from macft.backends.torch.process_group import TorchProcessGroup

        if device.kind != "cuda" or not isinstance(group, TorchProcessGroup):
            return device.budget
        card = self.probe(device.name)
        if not isinstance(card, Device):
            raise MacftError(f"The ranks have connected, and now {card}.")
        return card.budget // group.ranks_on_this_device

    def self_check_operations(self) -> Operations:
        from macft.backends.torch import checks

        return checks

    def model_checks(self, device: Device) -> Mapping[FastPath, PairedCheck]:
        from macft.backends.torch.checks import grouped_experts
        from macft.backends.torch.package_checks import PACKAGE_CHECKS

        checks = {FastPath.GROUPED_EXPERTS: grouped_experts, **PACKAGE_CHECKS}
        return {path: check for path, check in checks.items() if device.uses(path)}

    def experts_timer(self, layer: TimedExperts) -> Callable[[Device], float]:
        from macft.backends.torch.expert_timing import experts_seconds

        return partial(experts_seconds, layer)

    def can_compile_quantized_blocks(self, device: Device) -> bool:
        """Without the Triton kernel, torch compiles only blocks that are not quantized."""
        return device.uses(FastPath.TRITON)

    def reference_outputs(
        self,
        base: Path,
        adapter: Path | None,
        output: ModelOutput,
        labels: list[str] | None,
        sequences: Sequence[np.ndarray],
        vocab_size: int,
    ) -> np.ndarray:
        from macft.backends.torch.reference import transformers_outputs

        return transformers_outputs(base, adapter, output, labels, sequences, vocab_size)

    def reference_image_outputs(
        self, base: Path, adapter: Path | None, labels: list[str] | None, tokens: Tokens, vocab_size: int
    ) -> np.ndarray:
        from macft.backends.torch.reference import transformers_image_logits

        return transformers_image_logits(base, adapter, labels, tokens, vocab_size)
