"""Each of a device's checks passes as it is, and fails on a fault that is planted in its path."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import macft
from macft.backends import versions
from macft.backends.choice import choose_device
from macft.backends.devices import Device, FastPath
from macft.backends.self_check import runner
from macft.backends.torch import losses
from macft.backends.torch.kernels import flash, quantized_matmul
from macft.backends.torch.layers import lora
from macft.data.batching.objectives import LogitScaling
from macft.recipe import Machine
from tests.support import kernels, runs, samples
from tests.support.machines import MLX, TORCH, backend_module, needs_cuda, needs_mlx

DTYPES = ["float32", "bfloat16", "float16"]


@pytest.fixture(autouse=True)
def _nothing_has_passed_yet(monkeypatch, tmp_path):
    monkeypatch.setenv("MACFT_CACHE", str(tmp_path / "cache"))


def doctor(machine):
    outcome = runs.macft_cli("doctor", "--check", "--json", *runs.machine_words(machine))
    return outcome.status, {check["name"] for check in json.loads(outcome.out)["checks"] if not check["passed"]}


def failed(machine, **changes):
    device = replace(choose_device(Machine(**machine)), **changes)
    outcomes = runner.run_checks(device, compiles=machine["backend"] == "mlx", cuda_graphs=False, use_cache=False)[1]
    return {outcome.name for outcome in outcomes if not outcome.passed}


def wrap(monkeypatch, owner, name, change):
    """Puts `change(original, ...)` in a function's place."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **options: change(original, *given, **options))


@pytest.mark.slow_except("float32")
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_device_here_passes(dtype, machine):
    if dtype == "bfloat16" and choose_device(Machine(**machine | {"dtype": "auto"})).dtype == "float16":
        pytest.skip("this device has no bfloat16")
    checks = runs.macft_cli("doctor", "--check", "--json", *runs.machine_words(machine | {"dtype": dtype})).json[
        "checks"
    ]
    assert all(check["passed"] and 0 <= check["gap"] <= check["tolerance"] for check in checks)
    assert {"fused attention", "plain attention", "loss", "fused optimizer", "block"} <= {c["name"] for c in checks}


def test_the_table_names_each_check_and_its_gap():
    lines = runs.macft_cli("doctor", "--check", "machine.device=cpu").out.splitlines()
    assert lines[-2].split()[:2] == ["block", "passed"] and float(lines[-2].split()[2]) < 1e-5
    assert lines[-1].split()[:3] == ["streamed", "block", "passed"]


def plant_in_fused_attention(monkeypatch, backend, fault):
    if backend == "mlx":
        import mlx.core as mx

        owner, frozen = mx.fast, mx.stop_gradient
    else:
        owner, frozen = torch.nn.functional, torch.Tensor.detach
    faults = {
        "scale": lambda attend, *given, scale, **options: attend(*given, scale=1.1 * scale, **options),
        "backward": lambda attend, q, k, *rest, **options: attend(q, 0.9 * k + 0.1 * frozen(k), *rest, **options),
        "error": lambda *_, **__: 1 / 0,
        "nan": lambda attend, *given, **options: attend(*given, **options) * float("nan"),
    }
    wrap(monkeypatch, owner, "scaled_dot_product_attention", faults[fault])


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["scale", "backward", "error", "nan"])
@pytest.mark.parametrize("machine", [TORCH, pytest.param(MLX, marks=needs_mlx)], ids=["torch", "mlx"])
def test_wrong_fused_attention_fails_even_in_bfloat16(fault, machine, monkeypatch):
    plant_in_fused_attention(monkeypatch, machine["backend"], fault)
    assert doctor(machine | {"dtype": "bfloat16"}) == (0, {FastPath.FUSED_ATTENTION})


def plant_in_fused_optimizer(monkeypatch, backend):
    optimizer = backend_module(backend, "optimizer")
    if backend == "mlx":  # With no bias correction, as MLX's own Adam.
        wrap(monkeypatch, optimizer, "_compiled_adamw", lambda step, *given: step(*given[:-1], 1.0))
    else:
        no_decay = lambda options: options | {"weight_decay": 0.0} if options["fused"] else options  # noqa: E731
        wrap(monkeypatch, optimizer, "adamw", lambda step, *given, **options: step(*given, **no_decay(options)))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mistral", "bert"])
@pytest.mark.parametrize("machine", [TORCH, pytest.param(MLX, marks=needs_mlx)], ids=["torch", "mlx"])
def test_a_run_takes_the_plain_ways_and_says_so(machine, family, train, tiny_model, monkeypatch, capsys, as_on_a_mac):
    settings = {"model": tiny_model(family), "quantize": 4, "train__weight_decay": 0.5, "train__steps": 3}
    settings |= {"data__train": samples.labelled()} if family == "bert" else {}
    expected, wrong = train(machine, **settings), [FastPath.FUSED_ATTENTION, FastPath.FUSED_OPTIMIZER]
    monkeypatch.setenv("MACFT_CACHE", "another")
    plant_in_fused_attention(monkeypatch, machine["backend"], "scale")
    plant_in_fused_optimizer(monkeypatch, machine["backend"])
    if machine["backend"] == "mlx":
        import mlx.core as mx

        wrap(monkeypatch, mx, "quantized_matmul", lambda product, *given, **options: 1.01 * product(*given, **options))
        wrong.append(FastPath.QUANTIZED_MATMUL)
    run = train(machine, **settings)
    assert runs.adapter_gap(run, expected) < 1e-3
    err = capsys.readouterr().err
    assert [err.count(f"a slower way is taken: {path}") for path in wrong] == [1] * len(wrong)


@pytest.mark.slow
@pytest.mark.parametrize("machine", [TORCH, pytest.param(MLX, marks=needs_mlx)], ids=["torch", "mlx"])
@pytest.mark.parametrize("name", ["loss", "plain attention", "plain quantized matmul with LoRA", "plain optimizer"])
def test_with_no_plain_way_left_it_stops(name, machine, train, monkeypatch, tmp_path):
    is_mlx, module = machine["backend"] == "mlx", lambda part: backend_module(machine["backend"], part)
    a_little_more = lambda original, *given, **options: 1.001 * original(*given, **options)  # noqa: E731
    if name == "loss":
        wrap(monkeypatch, module("losses"), "vocabulary_logits", a_little_more)
    elif name == "plain attention":
        wrap(
            monkeypatch,
            *(
                (module("layers.attention").FlatAttention, "_unfused")
                if is_mlx
                else (module("layers.attention"), "attend_rows")
            ),
            a_little_more,
        )
    elif name == "plain optimizer":
        monkeypatch.setattr(module("optimizer"), "ADAM_BETAS", (0.8, 0.999))
        plant_in_fused_optimizer(monkeypatch, machine["backend"])
    else:
        wrap(monkeypatch, module("layers.lora").mx if is_mlx else quantized_matmul, "dequantize", a_little_more)
    status, wrong = doctor(machine)
    assert status == 2 and name in wrong
    with pytest.raises(macft.MacftError, match=f"no other way to take: {name}"):
        train(machine, output=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("machine", [TORCH, pytest.param(MLX, marks=needs_mlx)], ids=["torch", "mlx"])
def test_a_block_that_is_wrong_in_half_precision(machine, monkeypatch):
    def with_a_wrong_grad(backward, passes, start, grad):
        return backward(passes, start, grad if "float32" in str(grad.dtype) else 1.05 * grad)

    if machine["backend"] == "mlx":
        wrap(monkeypatch, backend_module("mlx", "tape").MlxTapePasses, "start_backward", with_a_wrong_grad)
    else:
        wrap(monkeypatch, backend_module("torch", "resident").ResidentPasses, "backward", with_a_wrong_grad)
    status, wrong = doctor(machine | {"dtype": "float16"})
    assert status == 2 and "block" in wrong


@pytest.mark.slow
@needs_mlx
def test_a_compiler_that_freezes_its_inputs_is_not_used(train, monkeypatch, capsys):
    import mlx.core as mx

    def compile_once(function):
        first = []
        return lambda *given: first[0] if first else first.append(function(*given)) or first[0]

    expected = runs.losses_of(train(MLX))
    monkeypatch.setattr(mx, "compile", compile_once)
    assert doctor(MLX) == (0, {FastPath.COMPILED_BLOCK})
    np.testing.assert_array_equal(runs.losses_of(train(MLX | {"compile": True})), expected)
    assert "a slower way is taken: compiled block" in capsys.readouterr().err


def test_a_missing_compiler_fails_torchs_compiled_block(monkeypatch):
    def no_compiler(*_):
        raise FileNotFoundError("g++")

    resident = backend_module("torch", "resident")
    monkeypatch.setattr(resident, "_compiled_block", lambda forward: torch.compile(forward, backend=no_compiler))
    assert doctor(TORCH | {"compile": True}) == (0, {FastPath.COMPILED_BLOCK})


@pytest.fixture
def as_on_cuda(monkeypatch):
    """A CPU takes CUDA's route, with plain torch in the kernels' place."""
    wrap(monkeypatch, Device, "uses", lambda uses, device, path: uses(replace(device, name="cuda"), path))
    monkeypatch.setattr(quantized_matmul, "_kernel", lambda: kernels.unpack)
    monkeypatch.setattr(losses, "_cross_entropy_kernel", lambda: kernels.cross_entropy_)
    monkeypatch.setattr(flash, "_ATEN", kernels)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "fault", [None, "misaligned mask", "lost window", "rounded scores", "swapped codes", "update added to the weight"]
)
def test_cudas_kernels(fault, dtype, as_on_cuda, monkeypatch):
    def merged(forward, linear, x):
        if not linear.uses_kernel or linear.lora_a is None:
            return forward(linear, x)
        weight = quantized_matmul.dequantize(linear.frozen._replace(dtype=torch.float32))
        return x @ (weight + linear.scale * linear.lora_b @ linear.lora_a).to(x.dtype).T

    def with_a_wider_window(options, scale, window, causal):
        return options(scale, window + 1 if window else 0, causal)

    if fault == "misaligned mask":
        monkeypatch.setattr(kernels, "_ALIGNS_AT_THE_END", False)
    elif fault == "lost window":
        wrap(monkeypatch, flash, "_options", with_a_wider_window)
    elif fault == "rounded scores":
        monkeypatch.setattr(kernels, "_SCORE_DTYPE", getattr(torch, dtype))
    elif fault == "swapped codes":
        wrap(monkeypatch, kernels, "unpack", lambda unpack, *given: unpack(*given).roll(1, 1))
    elif fault:
        wrap(monkeypatch, lora.LoraLinear, "forward", merged)
    path = (
        FastPath.FLASH_ATTENTION if fault in ("misaligned mask", "lost window", "rounded scores") else FastPath.TRITON
    )
    assert failed(TORCH | {"dtype": dtype}, has_flash_attention=True) == ({path} if fault else set())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4", "mxfp8", "fp8", "second scale"])
def test_an_unpacking_kernel_that_is_wrong_in_one_format(mode, as_on_cuda, monkeypatch):
    def unpack(correct, words, scales, biases, row_scales, bits, packed_mode, dtype):
        dense = correct(words, scales, biases, None if mode == "second scale" else row_scales, bits, packed_mode, dtype)
        return dense.abs() if packed_mode == mode else dense

    wrap(monkeypatch, kernels, "unpack", unpack)
    assert failed(TORCH) == {FastPath.TRITON}


@pytest.mark.slow
def test_a_loss_kernel_that_forgets_the_cap(as_on_cuda, monkeypatch):
    def without_cap(cross_entropy_, logits, bias, targets, scaling, with_grads):
        return cross_entropy_(logits, bias, targets, LogitScaling(scaling.logit_scale, None), with_grads)

    wrap(monkeypatch, kernels, "cross_entropy_", without_cap)
    assert failed(TORCH | {"dtype": "bfloat16"}) == {FastPath.TRITON_LOSS}


@pytest.mark.slow
def test_graphs_that_replay_old_inputs(as_on_cuda, monkeypatch):
    """A stand-in for the recording, whose real form needs a card."""

    class Replayed:
        def __init__(self, passes):
            self.passes, self.first = passes, None

        def run(self, context, loss):
            self.first = context if self.first is None or not is_stale else self.first
            hidden = self.passes.forward(self.first)
            self.passes.backward(hidden, loss(hidden))
            return True

    def with_graphs(configure, backend, runtime):
        configure(backend, runtime)
        backend._cuda_graphs = Replayed(backend._resident_passes) if runtime.cuda_graphs else None

    wrap(monkeypatch, backend_module("torch", "model_runner").TorchModelRunner, "configure", with_graphs)
    device = replace(choose_device(Machine(**TORCH | {"dtype": "float16"})), has_flash_attention=True)
    for is_stale in (False, True):
        proven = runner.run_checks(device, compiles=False, cuda_graphs=True, use_cache=False)[0]
        assert proven.failed == ({FastPath.CUDA_GRAPHS} if is_stale else set())


@needs_cuda
def test_real_graphs_that_skip_their_backward_pass(monkeypatch):
    graphs = backend_module("torch", "cuda_graphs").CudaGraphs
    wrap(monkeypatch, graphs, "_record", lambda record, *given: replace(made := record(*given), backward=made.forward))
    assert doctor({"device": "cuda"}) == (0, {FastPath.CUDA_GRAPHS})


@pytest.mark.slow
def test_passes_are_kept_for_one_device_dtype_and_set_of_versions(llama, monkeypatch):
    ran = []
    wrap(monkeypatch, runner, "_run", lambda run, check, device: ran.append(check.name) or run(check, device))

    def checks_run(**changes):
        ran.clear()
        macft.load(llama, machine=TORCH | changes).generate("Hello", max_tokens=1)
        return len(ran)

    assert checks_run() > 4 and checks_run() == 0 and checks_run(dtype="bfloat16") > 4
    monkeypatch.setattr(versions, "_PACKAGES", (*versions._PACKAGES, "numpy"))
    assert checks_run() > 4 and checks_run() == 0
    with monkeypatch.context() as patch:  # `doctor` believes no earlier pass, and takes it back.
        plant_in_fused_attention(patch, "torch", "scale")
        assert doctor(TORCH)[1] == {FastPath.FUSED_ATTENTION}
    assert checks_run() == 1


@pytest.mark.slow
def test_a_buffer_that_the_device_does_not_see_change_stops_a_streamed_run(train, machine, monkeypatch, tmp_path):
    monkeypatch.setenv("MACFT_CACHE", str(tmp_path / "own-cache"))
    buffers = backend_module(machine["backend"], "buffers")
    kind = buffers.SharedBuffer if machine["backend"] == "mlx" else buffers.Buffer
    make = kind.__init__

    def apart(buffer, *given, **options):
        make(buffer, *given, **options)
        buffer.host = buffer.host.copy()

    monkeypatch.setattr(kind, "__init__", apart)
    monkeypatch.setattr(kind, "send", lambda *_: None)
    with pytest.raises(macft.MacftError, match=r"self-check.*streamed block"):
        train(machine | {"stream": True})
