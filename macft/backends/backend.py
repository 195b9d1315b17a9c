"""`Backend`: all that macft needs from a framework, as one object. `registry.py` lists the implementations.

A `Backend` can be imported without its framework, so that `macft plan` can plan for a Mac on Linux, and for CUDA on a
Mac. Each method imports the framework only if it needs it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from macft.backends.devices import Device, FastPath
from macft.backends.load_spec import LoadSpec
from macft.backends.memory_model import MemoryModel
from macft.backends.model_runner import ModelRunner
from macft.backends.process_group import ProcessGroup
from macft.data.examples import Tokens
from macft.errors import first_line, is_importable
from macft.models.outputs import ModelOutput
from macft.models.spec import ModelSpec

if TYPE_CHECKING:
    from macft.backends.self_check.cases import Arrays, RandomInputs
    from macft.backends.self_check.operations import Operations
    from macft.backends.tower import Tower

PairedCheck = Callable[[Device, "RandomInputs"], tuple["Arrays", "Arrays"]]
"""Runs a kernel that has no NumPy reference. Returns its results, and those of the backend's plain implementation."""


class InstallProblem(NamedTuple):
    """Something that `macft doctor` reports."""

    problem: str
    fix: str


class TimedExperts(NamedTuple):
    """A layer of experts as a run would train it, for timing."""

    shapes: tuple[tuple[int, ...], ...]
    """Each projection's (experts, out_features, in_features)."""
    routed_tokens: int
    """A micro-batch's tokens, counted once for each expert that they go to."""
    bits: int | None
    lora_rank: int
    """0 if the experts have no LoRA."""


class Backend(ABC):
    """A framework: how to find its devices, load a model on one, check its kernels and predict its memory."""

    name: str
    """The value of `machine.backend`, and the name of the pip extra that installs it."""
    required_modules: tuple[str, ...]
    model_libraries: tuple[str, ...]
    """The distributions whose versions decide how a model is built."""
    memory_model: MemoryModel
    quantized_matmul: FastPath
    """The fast path that multiplies by a quantized matrix."""
    always_checked: frozenset[FastPath] = frozenset()
    """Fast paths that the self-check tries even on a device that would not use them."""
    compiles_quickly: bool
    """Whether compiling is so quick that a measurement or a self-check can afford it."""
    compiles_partial_models: bool
    """Whether blocks can be compiled when some are streamed from disk or lie on another rank."""
    has_decoding_step: bool = False
    """Whether it has `FastPath.DECODING_STEP`."""

    def is_installed(self) -> bool:
        return all(is_importable(module) for module in self.required_modules)

    def probe(self, device_name: str) -> Device | str:
        """Returns the device of this name, or the reason why it cannot be used."""
        if not self.is_installed():
            return f"{self.name} is not installed (macft's '{self.name}' extra has it)"
        try:
            return self._probe(device_name)
        except (ImportError, OSError) as error:
            return f"{self.name} is installed but does not load ({first_line(error)})"

    @abstractmethod
    def _probe(self, device_name: str) -> Device | str:
        """Asks the framework, which is known to be installed."""

    @abstractmethod
    def install_problems(self, probes: Mapping[str, Device | str]) -> list[InstallProblem]:
        """Lists what is wrong with this framework's install, given `probe`'s result for each of its devices."""

    @abstractmethod
    def model_runner_class(self) -> Callable[[LoadSpec], ModelRunner]:
        """Imports the framework and its model library, and returns the class that loads a model."""

    @abstractmethod
    def tower_class(self) -> type[Tower]:
        """Imports the framework, and returns the class that loads a vision tower."""

    @abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool:
        """Tells whether the framework raised this error because the device's memory ran out."""

    @abstractmethod
    def launched_rank(self) -> int | None:
        """Returns this process's rank if the framework's launcher started it as one of several, and else None."""

    @abstractmethod
    def join_process_group(self, device: Device) -> ProcessGroup:
        """Connects to the other ranks that the launcher started."""

    def budget_among_ranks(self, device: Device, group: ProcessGroup) -> int:
        """Returns the budget that this rank is left with once it has joined the others."""
        return device.budget

    @abstractmethod
    def self_check_operations(self) -> Operations:
        """Returns the operations that the self-check compares with NumPy."""

    def paired_checks(self) -> Mapping[FastPath, PairedCheck]:
        """Returns the self-checks of kernels that only this backend has."""
        return {}

    def model_checks(self, device: Device) -> Mapping[FastPath, PairedCheck]:
        """Returns the self-checks of `device.model_paths`."""
        return {}

    def gated_delta_timer(self, spec: ModelSpec) -> Callable[[Device], float] | None:
        """Returns a function that times this model's gated delta rule, if the faster way depends on the chip."""
        return None

    def experts_timer(self, layer: TimedExperts) -> Callable[[Device], float] | None:
        """Returns a function that times this layer, if the backend has `FastPath.GROUPED_EXPERTS`."""
        return None

    def can_compile_quantized_blocks(self, device: Device) -> bool:
        return True

    @abstractmethod
    def reference_outputs(
        self,
        base: Path,
        adapter: Path | None,
        output: ModelOutput,
        labels: list[str] | None,
        sequences: Sequence[np.ndarray],
        vocab_size: int,
    ) -> np.ndarray | None:
        """Loads an export in the library that it is meant for, with none of macft's code, and returns its logits.

        The result is (tokens, vocab_size), (sequences, labels) for a classifier, or the (tokens, hidden_size) hidden
        states of a model with no head. It is None if the library cannot read an adapter's base model, which is no fault
        of the export.
        """

    @abstractmethod
    def reference_image_outputs(
        self, base: Path, adapter: Path | None, labels: list[str] | None, tokens: Tokens, vocab_size: int
    ) -> np.ndarray:
        """Does what `reference_outputs` does, for one sequence with one image. On MLX, the library is mlx-vlm."""
