"""The Triton kernels give what plain torch gives. They run on a GPU or, with TRITON_INTERPRET=1, on the CPU.

Triton chooses its interpreter when it is imported, so `test_triton_without_gpu.py` runs these in another process.
"""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from macft.backends.choice import choose_device
from macft.backends.devices import FastPath
from macft.backends.self_check.cases import RandomInputs, relative_error
from macft.backends.self_check.checks import checks_for
from macft.backends.self_check.expert_cases import experts_cases
from macft.backends.torch import checks, losses
from macft.backends.torch.arrays import from_host
from macft.backends.torch.kernels import grouped_kernel, loss_kernel
from macft.backends.torch.kernels.quantized_matmul import FrozenMatrix
from macft.data.batching.objectives import LogitScaling
from macft.models.weights.quantization import Quantized, dequantize, quantize
from macft.recipe import Machine
from macft.tasks.sft import Supervised
from tests.support import oracle, tiny
from tests.support.machines import AVAILABLE, TORCH
from tests.support.triton_without_gpu import give_the_interpreter_bfloat16

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else "cuda"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
GROUPED = {"model_paths": frozenset({FastPath.GROUPED_EXPERTS})}

pytestmark = [
    pytest.mark.skipif(("torch", DEVICE) not in AVAILABLE, reason="there is no CUDA device"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, for the codes that stand for NaN.
]


@pytest.fixture(autouse=True)
def _bfloat16_as_on_a_card(monkeypatch):
    give_the_interpreter_bfloat16(monkeypatch.setattr)


def machine_in(dtype):
    return TORCH | {"device": DEVICE, "dtype": dtype}


def frozen(weight, dtype, uses_kernel, device=DEVICE):
    parts = (weight.words, weight.scales, weight.biases, weight.row_scales)
    tensors = [None if part is None else from_host(part).to(device) for part in parts]
    return FrozenMatrix(*tensors, weight.bits, weight.mode, dtype, uses_kernel)


@pytest.mark.parametrize(
    ("outputs", "inputs", "bits", "group"),
    [(70, 192, 4, 64), (20, 128, 2, 64), (9, 256, 8, 128), (9, 160, 3, 32), (9, 192, 5, 64), (9, 192, 6, 64)],
)
def test_unpacking_an_affine_matrix(outputs, inputs, bits, group):
    weight = quantize(np.random.default_rng(0).normal(size=(outputs, inputs)).astype(np.float32), bits, group)
    in_float32 = frozen(weight, torch.float32, uses_kernel=True).dense()
    np.testing.assert_allclose(in_float32.cpu().numpy(), dequantize(weight), atol=1e-6)
    for dtype in (torch.bfloat16, torch.float16):
        assert torch.equal(frozen(weight, dtype, uses_kernel=True).dense(), in_float32.to(dtype))


@pytest.mark.parametrize(
    ("mode", "bits", "group", "has_row_scales"),
    [
        ("mxfp4", 4, 32, False),
        ("nvfp4", 4, 16, False),
        ("nvfp4", 4, 16, True),
        ("mxfp8", 8, 32, False),
        ("fp8", 8, 160, False),
        ("fp8", 8, 2, False),
    ],
)
def test_unpacking_small_floats_gives_the_plain_values_exactly(mode, bits, group, has_row_scales):
    """Every code and every coded scale occurs, with those for NaN and for subnormal numbers."""
    random = np.random.default_rng(0)
    outputs = 70
    inputs = 160

    def every_byte(columns):
        return random.permutation(outputs * columns).astype(np.uint8).reshape(outputs, columns)

    scales = every_byte(inputs // group)
    if mode == "fp8":
        scales = random.uniform(0.001, 1, scales.shape).astype(np.float32)
    row_scales = random.uniform(0.001, 1, (outputs, 1)).astype(np.float32) if has_row_scales else None
    weight = Quantized(every_byte(inputs * bits // 8).view(np.uint32), scales, None, bits, mode, row_scales)
    for dtype in DTYPES:
        actual = frozen(weight, dtype, uses_kernel=True).dense().cpu()
        expected = frozen(weight, dtype, uses_kernel=False, device="cpu").dense()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def grouped_check(dtype):
    """Returns the device's own check of the grouped experts, and its error."""
    device = replace(choose_device(Machine(**machine_in(dtype))), **GROUPED)
    all_checks = checks_for(device, compiles=False, cuda_graphs=False, streams=False)
    check = next(check for check in all_checks if check.name == FastPath.GROUPED_EXPERTS)
    return check, check.measure(device)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_grouped_experts_pass_their_self_check_with_room(dtype):
    check, error = grouped_check(dtype)
    assert error < check.tolerance / 2


@pytest.mark.parametrize("changes", [{"dtype": "float32"}, {"dtype": "float16", "upcasts": True}], ids=str)
def test_grouped_experts_with_float32_activations(changes):
    device = replace(choose_device(Machine(**machine_in("float32"))), **GROUPED, **changes)
    case = experts_cases(RandomInputs(device.dtype))[1]
    assert relative_error(checks.experts(device, case), case.expected()) < 3e-5


@pytest.mark.parametrize("counts", [[0, 0, 1], [33, 1, 1, 1, 1], [64, 0, 0, 32, 0, 0], [0, 257]], ids=str)
def test_every_row_is_computed_under_any_routing(counts):
    """The experts that have no rows are never read, since a streamed layer may not have loaded them."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(sum(counts), 24, generator=generator).half()
    weight = torch.randn(len(counts), 20, 24, generator=generator).half()
    weight[torch.tensor(counts) == 0] = torch.nan
    expected = torch.cat([rows.float() @ matrix.float().T for rows, matrix in zip(x.split(counts), weight)])

    offsets = torch.tensor([0, *np.cumsum(counts)], dtype=torch.int32, device=DEVICE)
    matrices = FrozenMatrix(weight.to(DEVICE), None, None, None, 0, "affine", torch.float16, False)
    y = torch.ones(expected.shape, dtype=torch.float16, device=DEVICE)
    grouped_kernel.grouped_matmul(x.to(DEVICE), matrices, offsets, backward=False, factor=0.5, add_to=y)
    torch.testing.assert_close(y.cpu().float(), 1 + 0.5 * expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "loading", "runtime"),
    [("qwen3_moe", {"bits": 4, "stream": 1}, {"recompute": 1}), ("gpt_oss", {}, {})],
    ids=["streamed at 4 bits", "interleaved, with biases"],
)
def test_a_models_step_with_lora_on_grouped_experts(family, loading, runtime, tmp_path, monkeypatch):
    # The interpreter takes as long for a small tile as for a large one.
    monkeypatch.setattr(grouped_kernel, "_uses_tensor_cores", lambda _: IS_INTERPRETED)
    folder = tiny.make_model(tmp_path / family, family, num_hidden_layers=1, **ONE_LAYER.get(family, {}))
    source = oracle.random_source(folder, experts=True)
    examples = oracle.random_examples((9, 12), shared=3)
    with (
        oracle.Harness(source, TORCH, loading.get("bits")) as plain,
        oracle.Harness(source, machine_in("float32"), **loading, **GROUPED) as ours,
    ):
        expected = plain.gradient(Supervised(), examples)
        assert any("experts" in name for name in expected[1])
        monkeypatch.setattr("macft.backends.torch.layers.experts.ExpertMatmul", None)
        oracle.assert_same_gradient(ours.gradient(Supervised(), examples, **runtime), expected)


ONE_LAYER = {"gpt_oss": {"layer_types": ["full_attention"]}}


@pytest.mark.parametrize(("dtype", "tolerance"), list(zip(DTYPES, (1e-5, 2e-3, 2e-2))), ids=str)
@pytest.mark.parametrize(("scale", "cap", "has_bias"), [(1.0, None, False), (0.5, 4.0, True)])
def test_the_fused_loss(scale, cap, has_bias, dtype, tolerance):
    """The vocabulary takes two steps of the kernel, and the targets are at both of its ends."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(5, 16), (5000, 16), (5000,)]
    hidden, weight, bias = (torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes)
    head = losses.HeadTensors(weight, bias if has_bias else None)
    targets = torch.tensor([0, 4999, 4096, 17, 17], dtype=torch.int32, device=DEVICE)
    arguments = (LogitScaling(scale, cap), head, hidden, targets, 3)

    expected = losses.score_targets(*arguments, with_grads=True)
    actual = losses.fused_score_targets(*arguments, with_grads=True)
    torch.testing.assert_close(actual.log_probs, expected.log_probs, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(actual.logsumexp, expected.logsumexp, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(actual.hidden_grads, expected.hidden_grads, rtol=tolerance, atol=tolerance)
    assert torch.equal(losses.fused_score_targets(*arguments, with_grads=False).log_probs, actual.log_probs)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_fused_loss_passes_a_self_check_that_takes_it_several_steps(dtype, monkeypatch):
    device = choose_device(Machine(**machine_in(dtype)))
    monkeypatch.setattr("macft.backends.devices._REQUIRED_DEVICE_KIND", {})
    vocab_sizes = []

    def cross_entropy_(logits, *arguments):
        vocab_sizes.append(logits.shape[1])
        return loss_kernel.cross_entropy_(logits, *arguments)

    monkeypatch.setattr(losses, "_cross_entropy_kernel", lambda: cross_entropy_)
    all_checks = checks_for(device, compiles=False, cuda_graphs=False, streams=False)
    check = next(check for check in all_checks if check.name == FastPath.TRITON_LOSS)
    assert check.measure(device) < check.tolerance / 2
    assert max(vocab_sizes) > 2 * loss_kernel._COLUMNS


def test_a_nearly_certain_target_keeps_its_gradient():
    head = losses.HeadTensors(torch.tensor([[20.0], [0.0]], device=DEVICE))
    hidden = torch.ones((1, 1), device=DEVICE)
    targets = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    scores = losses.fused_score_targets(LogitScaling(1.0, None), head, hidden, targets, 1, with_grads=True)
    assert float(scores.hidden_grads) == pytest.approx(20 * np.exp(-20), rel=1e-4)
