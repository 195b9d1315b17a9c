"""The rotary embedding for longrope."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from macft.backends.torch.arrays import upload
from macft.models.rope import Rope


class LongRope(nn.Module):
    """Chooses the short or the long frequencies for each sequence. transformers' own chooses for the whole batch.

    `get_is_long` returns, for the micro-batch that is running, (tokens,): 1 where the sequence is long, and else 0.
    """

    def __init__(self, rope: Rope, device: torch.device, get_is_long: Callable[[], Tensor | None]) -> None:
        super().__init__()
        assert rope.long_frequencies is not None
        self.frequencies = upload(np.stack([rope.frequencies, rope.long_frequencies]).astype(np.float32), device)
        self.magnitude = rope.magnitude
        self.get_is_long = get_is_long

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Maps `position_ids`, (1, tokens), to cos and sin, each (1, tokens, rotary_dim) and in the dtype of `x`."""
        angles = position_ids[..., None] * self.frequencies[self.get_is_long()]
        angles = angles.repeat(1, 1, 2)
        cos = angles.cos() * self.magnitude
        sin = angles.sin() * self.magnitude
        return cos.to(x.dtype), sin.to(x.dtype)
