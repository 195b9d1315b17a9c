"""What a machine with no GPU can show of the Triton kernels: their results, that they compile, and their launches."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import triton

from benchmarks.experts import Layer, count_launches, random_experts
from macft.backends.devices import Device, FastPath
from macft.backends.self_check.cases import RandomInputs
from macft.backends.torch.arrays import from_host
from macft.backends.torch.kernels import grouped_kernel
from macft.backends.torch.kernels.loss_kernel import cross_entropy_
from macft.backends.torch.kernels.quantized_matmul import FrozenMatrix
from macft.backends.torch.kernels.unpack_kernel import unpack
from macft.data.batching.objectives import LogitScaling
from tests.support import samples
from tests.support.planning import plan
from tests.support.self_checks import after_check_of
from tests.support.triton_without_gpu import compiling_for

# Each card's compute capability, its dtype, and the shared memory that one program may have there.
CARDS = {
    "T4": (75, "float16", 64 << 10),
    "RTX 3090": (86, "bfloat16", 99 << 10),
    "H100": (90, "bfloat16", 227 << 10),
}


@pytest.mark.slow
def test_the_kernels_in_the_interpreter():
    tests = Path(__file__).with_name("test_triton_kernels.py")
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", str(tests)]
    ended = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "passed" in ended.stdout and "skipped" not in ended.stdout


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize("card", CARDS)
def test_the_kernels_compile_for_each_card(card, monkeypatch, tmp_path):
    capability, dtype_name, shared_memory = CARDS[card]
    dtype = getattr(torch, dtype_name)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(grouped_kernel, "_is_before_ampere", lambda _: capability < 80)
    device = Device("torch", "cpu", dtype_name, 0, card)
    layer = Layer(num_experts=3, hidden_size=256, intermediate_size=256, mode="mxfp4")
    down_proj = random_experts(layer, device, is_grouped=True).down_proj
    x = torch.zeros((512, 256), dtype=dtype)
    offsets = torch.zeros(4, dtype=torch.int32)
    inputs = RandomInputs(dtype_name)
    fp8 = inputs.quantized(64, 256, 8, "fp8")

    stacked = inputs.quantized(256, 256, 3).mapped(lambda part: np.stack([part] * 3))
    parts = map(from_host, (stacked.words, stacked.scales, stacked.biases))
    three_bits = FrozenMatrix(*parts, None, 3, "affine", dtype, uses_kernel=True)

    with compiling_for(capability) as products:
        grouped_kernel.grouped_matmul(x, three_bits, offsets, backward=True)
        grouped_kernel.grouped_matmul(x, down_proj.frozen, offsets, backward=False)
        grouped_kernel.grouped_matmul(x[:8], down_proj.frozen, offsets, backward=True)
        grouped_kernel.grouped_weight_grad(x, x[:, :16].contiguous(), offsets, torch.float32)
    with compiling_for(capability) as others:
        unpack(from_host(fp8.words), from_host(fp8.scales), None, None, 8, "fp8", dtype)
        cross_entropy_(x, None, offsets, LogitScaling(1.0, 30.0), with_grads=True)
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= shared_memory for kernel in products + others)
    assert len(products + others) == 6
    if capability >= 80:
        assert all("mma" in kernel.asm["ptx"] for kernel in products), "they should use the tensor cores"


def test_a_kernel_that_needs_too_much_shared_memory_loads_nothing_ahead():
    stages_run = []

    def kernel(num_stages, **_):
        if num_stages > 1:
            raise triton.OutOfResources(2, 1, "shared memory")
        stages_run.append(num_stages)

    grouped_kernel._launch(kernel, grouped_kernel._TALL_TILE)
    assert stages_run == [1]


def test_the_plan_holds_no_copy_of_grouped_experts(tmp_path, monkeypatch):
    """One of Mixtral's experts is 112 MiB when it is dequantized, and its largest linear layer is 32."""
    words = ["quantize=4", "lora.experts=true", "machine.recompute=false", "--hardware", "h100"]
    config = {"model_type": "mixtral"}
    grouped = plan(tmp_path, config, samples.chats(), *words).json
    monkeypatch.setattr("macft.backends.devices.fast_paths_for", lambda _: frozenset())
    in_turn = plan(tmp_path, config, samples.chats(), *words).json

    # Rank 16, on 8 experts in each of 32 layers. The gate and up projections share their A.
    lora_parameters = 16 * 8 * (2 * 4096 + 3 * 14336)
    saving = ((112 - 32) << 20) + 32 * 2 * lora_parameters - 4 * lora_parameters
    assert in_turn["memory"]["activations"] - grouped["memory"]["activations"] == pytest.approx(saving, rel=0.01)


@pytest.mark.parametrize("has_lora", [False, True], ids=["frozen", "with LoRA"])
@pytest.mark.parametrize("mode", [None, "affine", "mxfp4", "nvfp4", "fp8"])
def test_launches_do_not_grow_with_the_experts(mode, has_lora):
    few, many = (count_launches(Layer(count, mode=mode, has_lora=has_lora), is_grouped=True) for count in (4, 32))
    assert few == many <= 50


def test_the_count_sees_a_loop_over_the_experts():
    few, many = (count_launches(Layer(count), is_grouped=False) for count in (4, 32))
    assert many > 5 * few


def test_grouped_experts_never_wait_for_the_device():
    """A tensor on the meta device has no values, so any attempt to read one raises."""
    assert count_launches(Layer(32), is_grouped=True, device_name="meta")
    with pytest.raises((RuntimeError, NotImplementedError)):
        count_launches(Layer(32), is_grouped=False, device_name="meta")


def plain_grouped_matmul(x, matrices, offsets, *, backward, factor=1.0, add_to=None):
    outputs = []
    for expert, rows in enumerate(x.split(offsets.diff().tolist())):
        matrix = matrices.select(expert).dense().float()
        outputs.append(factor * rows.float() @ (matrix if backward else matrix.T))
    y = torch.cat(outputs).to(x.dtype)
    return y if add_to is None else add_to.add_(y)


def plain_weight_grad(grad_y, x, offsets, dtype):
    counts = offsets.diff().tolist()
    by_expert = zip(grad_y.float().split(counts), x.float().split(counts))
    return torch.stack([grad_rows.T @ rows for grad_rows, rows in by_expert]).to(dtype)


@pytest.mark.parametrize("fault", [None, "a row goes to the next expert", "no second scale", "stale gradient", "error"])
def test_wrong_grouped_experts_fail_their_self_check(fault, monkeypatch):
    """Plain torch stands in for the kernels."""

    def grouped_matmul(x, matrices, offsets, **options):
        if fault == "a row goes to the next expert":
            offsets = torch.where(offsets == 131, 130, offsets)
        elif fault == "no second scale":
            matrices = matrices._replace(row_scales=None)
        elif fault == "error":
            raise RuntimeError("out of resource: shared memory")
        return plain_grouped_matmul(x, matrices, offsets, **options)

    def weight_grad(grad_y, x, offsets, dtype):
        grad = plain_weight_grad(grad_y, x, offsets, dtype)
        if fault == "stale gradient":
            grad[offsets.diff() == 0] = grad[0]
        return grad

    monkeypatch.setattr(grouped_kernel, "grouped_matmul", grouped_matmul)
    monkeypatch.setattr(grouped_kernel, "grouped_weight_grad", weight_grad)
    checked = after_check_of(FastPath.GROUPED_EXPERTS, "bfloat16", monkeypatch)
    assert checked.uses(FastPath.GROUPED_EXPERTS) == (fault is None)
