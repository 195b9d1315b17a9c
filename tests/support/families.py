"""The families that the gradient tests take."""

import pytest

from tests.support import oracle
from tests.support.tiny import DECODERS

KINDS = ["qwen3_5_moe", "gemma4", "gemma3n_text", "gpt_oss", "nemotron_h", "glm4_moe_lite"]
"""Between them, these have every kind of layer. In `EVERY`, the other families run only with --slow."""
EVERY = [family if family in KINDS else pytest.param(family, marks=pytest.mark.slow) for family in DECODERS]


def with_experts(folder):
    """Returns a random adapter, which adapts the experts too if the model has any."""
    return oracle.random_source(folder, experts=oracle.has_experts(folder))
