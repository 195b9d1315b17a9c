"""The buffers that streamed weights are read into, and their way to a device that has memory of its own."""

import os
from functools import partial

import numpy as np
import torch
from torch import Tensor

from macft.backends import host_memory
from macft.backends.load_spec import LoadSpec
from macft.backends.streaming.reading import BufferContents
from macft.backends.streaming.stream import WeightStream, stream_buffer_bytes
from macft.backends.torch.arrays import from_host

_SHARE_OF_HOST_TO_PIN = 0.7


class Buffer:
    """Implements the stream's `Buffer`.

    On a CPU, the disk is read straight into the buffer. With `has_staging`, it is read into host memory first.
    """

    sends_in_background = False

    def __init__(self, size: int, device: torch.device, *, has_staging: bool) -> None:
        self._memory = torch.empty(size, dtype=torch.uint8, device=device)
        self._has_staging = has_staging
        self.host = self._allocate_staging(size) if has_staging else self._memory.numpy()

    def send(self, contents: BufferContents) -> None:
        if self._has_staging:
            for span in contents.unsent:
                staged = torch.from_numpy(contents.memory[span])
                self._memory[span].copy_(staged, non_blocking=self.sends_in_background)
        contents.unsent.clear()

    def view(self, contents: BufferContents, array: np.ndarray) -> Tensor:
        on_host = from_host(array)
        start = contents.offset(array)
        if start is None:
            return on_host.to(self._memory.device)
        return self._memory[start : start + array.nbytes].view(on_host.dtype).view(on_host.shape)

    def release(self) -> None:
        """Has nothing to note, since the next copy waits for the work that is queued before it."""

    def _allocate_staging(self, size: int) -> np.ndarray:
        return np.empty(size, np.uint8)


class CudaBuffer(Buffer):
    """Copies on a CUDA stream of its own, while the device works on the block before."""

    sends_in_background = True

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__(size, device, has_staging=True)
        self._copy_stream = torch.cuda.Stream(device)
        self._released = torch.cuda.Event()
        self.release()

    def send(self, contents: BufferContents) -> None:
        if contents.unsent:
            # The reader's thread starts on the first card, where leaving the stream would create a context.
            with torch.cuda.device(self._memory.device), torch.cuda.stream(self._copy_stream):
                self._copy_stream.wait_event(self._released)
                super().send(contents)
            self._copy_stream.synchronize()

    def release(self) -> None:
        """Marks the point in the queued work after which the buffer may be overwritten."""
        self._released.record(torch.cuda.current_stream(self._memory.device))

    def _allocate_staging(self, size: int) -> np.ndarray:
        return _allocate_pinned(self._memory.device, size)


def open_stream(load_spec: LoadSpec) -> WeightStream:
    """Returns the stream for this model. On CUDA, it keeps the blocks in pinned host memory if they fit there."""
    device = torch.device(load_spec.device.name)
    if device.type != "cuda":
        return WeightStream(load_spec, partial(Buffer, device=device, has_staging=device.type != "cpu"))
    make_buffer = partial(CudaBuffer, device=device)
    is_read_again = load_spec.resolved_placement.buffers > 1  # With one buffer, the model is read for a single pass.
    if _fits_in_pinned_memory(load_spec) and is_read_again:
        return WeightStream(load_spec, make_buffer, partial(_allocate_pinned, device))
    return WeightStream(load_spec, make_buffer)


def _fits_in_pinned_memory(load_spec: LoadSpec) -> bool:
    placement = load_spec.resolved_placement
    sizes = [stream_buffer_bytes(load_spec)] * (len(placement.streamed) + placement.buffers)
    sizes += [stream_buffer_bytes(load_spec, of_head=True)] * len(placement.head_slices)
    # torch rounds each pinned allocation up to a power of two.
    pinned_bytes = sum(1 << (size - 1).bit_length() for size in sizes)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return pinned_bytes < _SHARE_OF_HOST_TO_PIN * host_memory.available() / local_ranks


def _allocate_pinned(device: torch.device, size: int) -> np.ndarray:
    with torch.cuda.device(device):
        return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()
