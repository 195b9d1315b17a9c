"""The buffer that streamed weights are read into."""

import mlx.core as mx
import numpy as np

from macft.backends.mlx.arrays import upload
from macft.backends.streaming.reading import BufferContents

_WORD_BYTES = 4


class SharedBuffer:
    """Implements the stream's `Buffer` in unified memory: the host reads into it, and MLX uses it with no copy."""

    sends_in_background = False

    def __init__(self, size: int) -> None:
        # Counted in bytes, its length could pass int32's range.
        self._words = mx.contiguous(mx.zeros(size // _WORD_BYTES, mx.uint32))
        mx.eval(self._words)
        self.host = np.array(self._words, copy=False).view(np.uint8)

    def send(self, contents: BufferContents) -> None:
        contents.unsent.clear()

    def view(self, contents: BufferContents, array: np.ndarray) -> mx.array:
        start = contents.offset(array)
        if start is None or array.nbytes % _WORD_BYTES:
            return upload(array)
        stop = start + array.nbytes
        words = self._words[start // _WORD_BYTES : stop // _WORD_BYTES]
        return words.view(getattr(mx, array.dtype.name)).reshape(array.shape)

    def release(self) -> None:
        """Has nothing to wait for, since each block is evaluated before its buffer is released."""
