"""Buffers that streamed weights are read into, and their way to a device that has memory of its own."""

import os
from functools import partial

import numpy as np
import torch
from torch import Tensor

from macft.backends import host_memory
from macft.backends.model_runner import LoadSpec
from macft.backends.streaming.reading import Contents
from macft.backends.streaming.stream import Stream, stream_buffer_bytes
from macft.backends.torch.arrays import from_host

_SHARE_OF_HOST_TO_PIN = 0.7


class Buffer:
    """On a CPU, the host's memory is the device's."""

    sends_in_background = False

    def __init__(self, size: int, device: torch.device, *, is_apart: bool) -> None:
        self._memory = torch.empty(size, dtype=torch.uint8, device=device)
        self._is_apart = is_apart
        self.host = self._staging(size) if is_apart else self._memory.numpy()

    def send(self, contents: Contents) -> None:
        for span in contents.unsent if self._is_apart else ():
            self._memory[span].copy_(torch.from_numpy(contents.memory[span]), non_blocking=self.sends_in_background)
        contents.unsent.clear()

    def view(self, contents: Contents, array: np.ndarray) -> Tensor:
        like = from_host(array)
        if (start := contents.offset(array)) is None:
            return like.to(self._memory.device)
        return self._memory[start : start + array.nbytes].view(like.dtype).view(like.shape)

    def release(self) -> None:
        """A copy waits for the work that is queued before it."""

    def _staging(self, size: int) -> np.ndarray:
        return np.empty(size, np.uint8)


class CudaBuffer(Buffer):
    """Copies on a stream of its own, beside the work on the block before."""

    sends_in_background = True

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__(size, device, is_apart=True)
        self._copies, self._released = torch.cuda.Stream(device), torch.cuda.Event()
        self.release()

    def send(self, contents: Contents) -> None:
        if contents.unsent:
            # The reader's thread starts on the first card, where leaving the stream would create a context.
            with torch.cuda.device(self._memory.device), torch.cuda.stream(self._copies):
                self._copies.wait_event(self._released)
                super().send(contents)
            self._copies.synchronize()

    def release(self) -> None:
        self._released.record(torch.cuda.current_stream(self._memory.device))

    def _staging(self, size: int) -> np.ndarray:
        return _pinned(self._memory.device, size)


def open_stream(load_spec: LoadSpec) -> Stream:
    device = torch.device(load_spec.device.name)
    if device.type != "cuda":
        return Stream(load_spec, lambda size: Buffer(size, device, is_apart=device.type != "cpu"))
    # torch rounds each pinned allocation up to a power of two.
    sizes = [stream_buffer_bytes(load_spec)] * (len(load_spec.placed.streamed) + load_spec.placed.buffers)
    sizes += [stream_buffer_bytes(load_spec, of_head=True)] * len(load_spec.placed.head_slices)
    room = _SHARE_OF_HOST_TO_PIN * host_memory.available() / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    has_room = sum(1 << (size - 1).bit_length() for size in sizes) < room
    keeps = has_room and load_spec.placed.buffers > 1  # With one buffer, the model is read for a single pass.
    return Stream(load_spec, lambda size: CudaBuffer(size, device), partial(_pinned, device) if keeps else None)


def _pinned(device: torch.device, size: int) -> np.ndarray:
    with torch.cuda.device(device):
        return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()
