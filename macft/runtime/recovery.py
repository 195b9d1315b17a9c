"""Keeps a loaded model inside its memory budget, and recovers from out-of-memory and from overflow in float16."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Final, TypeVar

import numpy as np

from macft.adapters.adapter import Tensors
from macft.backends.choice import load_model_runner
from macft.backends.devices import Device, FastPath
from macft.backends.load_spec import LoadSpec
from macft.backends.model_runner import ModelRunner
from macft.backends.placement import place
from macft.backends.process_group import ProcessGroup, all_gather
from macft.backends.registry import backend_of
from macft.backends.runtime_config import RuntimeConfig
from macft.backends.self_check.runner import self_checked
from macft.errors import MacftError, first_line, listing
from macft.files import readable
from macft.models.weights import quantized_cache
from macft.notices import notice, say
from macft.runtime.image_features import ImageEncoder, open_image_encoder

T = TypeVar("T")
_MAX_CAUSE_LENGTH = 100  # An allocator's message can run to a paragraph.


class OutOfMemory(MacftError):
    """The work does not fit, and no setting is left that would use less memory."""


class _OverBudget(Exception):
    """The peak passed the budget, although no allocation failed."""


class RecoveringModel(ABC):
    """The part of the `Engine` that loads the model, and repeats work that has failed.

    When memory runs out, it repeats the work with leaner settings. When float16 overflows, it loads the model again in
    a wider dtype. So `device`, `runtime` and `model_runner` may differ after any call, and only it changes them.

    `runtime` is the `RuntimeConfig`: the settings that trade speed for memory. Leaner ones need less memory.
    """

    def __init__(
        self,
        load_spec: LoadSpec,
        runtime: RuntimeConfig,
        leaner: Callable[[RuntimeConfig], RuntimeConfig | None],
        process_group: ProcessGroup,
        kept_state: tuple[str, ...],
        check_interrupt: Callable[[], None],
        image_encoder: ImageEncoder | None,
    ) -> None:
        """Loads the model. `Engine` describes the arguments."""
        self.spec: Final = load_spec.weights.spec
        self.is_pipeline_parallel: Final = len(load_spec.resolved_placement.layers) < self.spec.num_hidden_layers
        """Whether the ranks divide the layers among them. If not, they divide the examples."""
        self._process_group = process_group
        self._leaner = leaner
        self._kept_state = kept_state
        self._check_interrupt = check_interrupt
        self._state_during_reload: dict[str, Tensors] = {}
        """It is held here so that a run can still be saved if the model fails to load again."""
        self._image_encoder = image_encoder or open_image_encoder(load_spec)

        self._load_spec = replace(load_spec, between_blocks=check_interrupt)
        _cache_streamed_blocks(load_spec)
        self._model_runner = load_model_runner(self._load_spec)
        self._configure(runtime)
        self._initial_runtime: RuntimeConfig | None = runtime
        """None once the model has been loaded again, since it may not suit the new placement or dtype."""
        self._peak_memory = self._model_runner.peak_memory()
        if image_encoder:
            self._peak_memory = max(self._peak_memory, image_encoder.peak_alone)

    @property
    def device(self) -> Device:
        return self._load_spec.device

    @property
    def runtime(self) -> RuntimeConfig:
        return self._runtime

    @property
    def model_runner(self) -> ModelRunner:
        return self._model_runner

    @property
    def process_group(self) -> ProcessGroup:
        return self._process_group

    def zero_grad(self) -> None:
        self._model_runner.zero_grad()
        if self._image_encoder:
            self._image_encoder.zero_grad()

    # Memory, and recovery from running out of it.

    def check_budget_and_interrupt(self) -> None:
        """Checks the peak against the budget, since Metal and the CPU refuse no allocation, and checks for Ctrl-C."""
        peak = self._model_runner.peak_memory()
        budget = self.device.budget
        if peak > budget:
            raise _OverBudget(f"a peak of {readable(peak)}, over the budget of {readable(budget)}")
        self._peak_memory = max(self._peak_memory, peak)
        self._check_interrupt()

    def take_peak_memory(self, start_from: int = 0) -> int:
        """Returns the peak in bytes since the last call. The next call returns at least `start_from`."""
        peak = max(self._peak_memory, self._model_runner.peak_memory())
        self._peak_memory = start_from
        return peak

    def release_memory(self) -> None:
        """Keeps the framework's cache of freed buffers from growing in a long-lived process."""
        self._model_runner.release_memory()

    def restore_initial_runtime(self) -> None:
        """Undoes the leaner settings that running out of memory forced, unless the model had to be loaded again."""
        if self._initial_runtime is not None and self._initial_runtime != self._runtime:
            self._configure(self._initial_runtime)

    def retry_on_oom(self, work: Callable[[], T], shrink: Callable[[], bool] = lambda: False) -> T:
        """Repeats the work with leaner settings until it fits, on every rank that it needs.

        `shrink` is tried first, and returns whether it has made the work itself smaller.
        """
        while True:
            cause = None
            try:
                result = work()
            except (_OverBudget, RuntimeError, MemoryError) as error:
                if not self._is_out_of_memory(error):
                    raise
                cause = first_line(error)[:_MAX_CAUSE_LENGTH]

            # Out here, the traceback does not hold the failed attempt's arrays.
            if not self._is_set_on_any_stage(bool(cause)):
                return result
            if self._image_encoder:
                self._image_encoder.unload_tower()
            if shrink():
                notice(f"Short of memory ({cause}). Repeating with fewer rows at a time; the result is the same.")
                self._configure(self._runtime)  # This frees what the allocator has kept.
            else:
                self.zero_grad()
                self._use_leaner_runtime(cause)
            self._model_runner.peak_memory()  # Resets the peak, which is the failed attempt's.

    def _is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, _OverBudget) or backend_of(self.device).is_out_of_memory(error)

    def _is_set_on_any_stage(self, flag: bool) -> bool:
        """Returns whether the flag is set on this rank, or on any other stage of its pipeline."""
        if not self.is_pipeline_parallel:
            return flag
        return bool(all_gather(self._process_group, flag).any())

    def _use_leaner_runtime(self, cause: str | None) -> None:
        """Moves to the next settings. `cause` is None if it was another stage that ran out of memory."""
        proposal = self._leaner(self._runtime) if cause else self._runtime
        runtime = self._agree_on(proposal)
        if runtime is None:
            place_name = self.device.description if cause else "another rank"
            detail = f" ({cause})" if cause else ""
            raise OutOfMemory(
                f"Out of memory on {place_name} at the leanest settings{detail}. "
                "Close other programs or raise machine.memory; `macft plan` shows what else would fit."
            )

        changes = [f"{key}={value}" for key, value in vars(runtime).items() if value != getattr(self._runtime, key)]
        with_changes = f" with {listing(changes)}" if changes else ""
        notice(f"Short of memory ({cause or 'on another rank'}). Repeating{with_changes}; the result is the same.")
        if runtime.stream == self._runtime.stream:
            self._configure(runtime)
        else:
            self._reload(self_checked(self.device, streams=True), runtime)

    def _agree_on(self, proposal: RuntimeConfig | None) -> RuntimeConfig | None:
        """Gives all stages of a pipeline the same micro-batches and groups. Returns None if any has no proposal."""
        if not self.is_pipeline_parallel:
            return proposal
        local_sizes = (proposal.micro_batch_tokens, proposal.group_tokens) if proposal else (0, 0)
        sizes_by_stage = all_gather(self._process_group, *local_sizes)
        micro_batch_tokens, group_tokens = sizes_by_stage.min(axis=0).tolist()
        if proposal is None or micro_batch_tokens == 0:
            return None
        return replace(proposal, micro_batch_tokens=micro_batch_tokens, group_tokens=group_tokens)

    def _configure(self, runtime: RuntimeConfig) -> None:
        self._runtime = runtime
        self._model_runner.configure(runtime)

    def _reload(self, device: Device, runtime: RuntimeConfig) -> None:
        """Loads the model again, in another dtype or with more layers streamed, and carries its state over."""
        placement = place(self.spec, device, runtime.stream, self._load_spec.resolved_placement.layers)
        load_spec = replace(self._load_spec, device=device, placement=placement)
        try:
            _cache_streamed_blocks(load_spec)
        except MacftError as error:
            # The training loop saves after OutOfMemory, and a pipeline cannot save without the other ranks.
            if self.is_pipeline_parallel:
                raise
            raise OutOfMemory(f"Out of memory. {error}") from None

        if device != self.device:
            self._device_changed()
        self._state_during_reload = {part: self._model_runner.state_dict(part, copy=False) for part in self._kept_state}
        self._model_runner.close()
        if self._image_encoder:
            self._image_encoder.set_device(device)
        self._model_runner = load_model_runner(load_spec)
        self._load_spec = load_spec
        self._initial_runtime = None
        self._configure(runtime)
        for part in self._kept_state:
            self._model_runner.load_state_dict(part, self._state_during_reload.pop(part))

    @abstractmethod
    def _device_changed(self) -> None:
        """Drops whatever was made for the former device, which had another dtype or other fast paths."""

    # Recovery from overflow in float16.

    def retry_on_overflow(self, work: Callable[[], np.ndarray]) -> np.ndarray:
        """Repeats the work in a wider dtype if its result is not finite. It must give all ranks the same result."""
        result = work()
        if not np.isfinite(result).all() and self.upcast_on_all_ranks():
            return work()
        return result

    def upcast_on_all_ranks(self) -> bool:
        """Returns whether any rank upcast. One may have done so before, alone, while sampling its completions."""
        has_upcast = self.upcast()
        return bool(all_gather(self._process_group, has_upcast).any())

    def upcast(self) -> bool:
        """Loads a float16 model again in a dtype with more range. Returns False if it already has such a dtype."""
        device = self.device
        if device.activation_dtype != "float16":
            return False
        runtime = replace(self._runtime, cuda_graphs=False)
        if device.fallback_dtype:  # It takes no more memory than was planned.
            notice(
                f"This model's activations overflow float16, so it computes in {device.fallback_dtype} from here on."
            )
            device = replace(device, dtype=device.fallback_dtype)
            device = self_checked(device, compiles=runtime.compile, streams=runtime.stream > 0)
            runtime = replace(runtime, compile=runtime.compile and device.uses(FastPath.COMPILED_BLOCK))
        else:
            notice("This model's activations overflow float16, so they are held in float32 from here on.")
            device = replace(device, upcasts=True)
        self._reload(device, runtime)
        return True


def _cache_streamed_blocks(load_spec: LoadSpec) -> None:
    """Writes the quantized weights of the streamed layers to disk, where each pass will read them."""
    streamed = load_spec.resolved_placement.streamed
    if load_spec.weights.bits and streamed:
        say(f"Quantizing the layers to stream, once each, into {quantized_cache.root()}.")
        for index in streamed:
            load_spec.weights.cache_on_disk(index)
