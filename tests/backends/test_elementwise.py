"""torch's norms and ropes on a CPU, beside the library's own."""

import pytest
import torch
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama
from transformers.models.olmo3 import modeling_olmo3

from macft.backends.torch.kernels import elementwise
from macft.tasks.sft import Supervised
from tests.support import oracle
from tests.support.machines import TORCH


def is_fused(module):
    return type(module).__module__ == elementwise.__name__


def gradient(folder):
    with oracle.Harness(oracle.random_source(folder), TORCH) as ours:
        fused = [module for module in ours.backend._model.blocks[0].modules() if is_fused(module)]
        return ours.gradient(Supervised(), oracle.random_examples()), len(fused)


@pytest.mark.parametrize(("family", "replaced"), [("llama", 3), ("qwen3", 5), ("gemma2", 1), ("phi", 1)])
def test_the_gradient_is_the_librarys(family, replaced, tiny_model, monkeypatch):
    fused, count = gradient(tiny_model(family))
    monkeypatch.setattr(elementwise, "fuse", lambda _: None)
    plain, none = gradient(tiny_model(family))
    assert (count, none) == (replaced, 0)
    oracle.assert_same_gradient(fused, plain, 1e-5)


def test_a_function_that_computes_something_else_is_left_alone():
    class ShiftedRMSNorm(modeling_olmo3.Olmo3RMSNorm):
        def forward(self, x):
            return super().forward(x) + 0.01 * x

    norms = torch.nn.Sequential(modeling_olmo3.Olmo3RMSNorm(8), ShiftedRMSNorm(8)).requires_grad_(False)
    elementwise.fuse(norms)
    assert list(map(is_fused, norms)) == [True, False]
    assert elementwise._is_plain_rope(modeling_llama.apply_rotary_pos_emb)
    assert not elementwise._is_plain_rope(modeling_cohere.apply_rotary_pos_emb)  # It pairs neighbours.
