"""The probes that calibration uses, against transformers' own inputs and gradients."""

from contextlib import closing

import numpy as np
import pytest
import torch

from macft.backends.choice import choose_device
from macft.backends.probes import InputProbe, ScaleGradientProbe
from macft.convert import streamed_engine as loading
from macft.convert.quantizing.calibrate import _idle_adapter
from macft.models.base import open_model
from macft.models.weights.quantization import as_float32, quantize
from macft.recipe import Machine
from macft.runtime.engine import LocalBatch
from macft.tasks.sft import Supervised
from macft.tasks.task import StepBatch
from tests.support import oracle

EXAMPLES = oracle.random_examples()
INDICES = list(range(len(EXAMPLES)))


def loaded(folder, machine, monkeypatch):
    monkeypatch.setattr(loading, "_MICRO_BATCH_TOKENS", 64)  # So that a sum spans several micro-batches.
    weights = open_model(str(folder)).weights(4)
    return closing(loading.streamed_engine(weights, _idle_adapter(weights.spec), choose_device(Machine(**machine))))


def stock_gradient(gradients, block, path):
    module, rows = block.adapted_as(path)
    if path in block.linears:
        return gradients[f"{block.prefix}.{path}.weight"]
    return gradients[f"{block.prefix}.{module}"][:, rows]


@pytest.mark.slow_except("llama")
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "lfm2", "qwen3_5_text"])
def test_the_gradients_of_scales_and_biases_are_those_of_autograd(family, machine, tiny_model, monkeypatch):
    folder = tiny_model(family)
    stock = oracle.stock_model(folder, bits=4)
    oracle.stock_loss(stock, EXAMPLES).backward()
    gradients = oracle.stock_gradients(stock)

    weights = open_model(str(folder)).weights()
    expected = {}
    for block in weights.spec.blocks:
        for path, shape in block.matrices.items():
            name = f"{block.prefix}.{path}.weight"
            if shape[-1] % 64 == 0:
                packed = quantize(weights.weight(name), 4)
                by_group = (*packed.scales.shape, 64)
                codes = (as_float32(packed).reshape(by_group) - packed.biases[..., None]) / packed.scales[..., None]
                gradient = stock_gradient(gradients, block, path).reshape(by_group)
                expected[name] = np.array([(gradient * codes.round()).sum(-1), gradient.sum(-1)])

    measured = {}
    shapes = {name: values.shape[1:] for name, values in expected.items()}
    probe = ScaleGradientProbe(shapes, lambda _, sums: measured.update(sums))
    with loaded(folder, machine, monkeypatch) as engine, engine.model_runner.probed(probe):
        engine.compute_gradient(LocalBatch(StepBatch(Supervised(), EXAMPLES, INDICES), INDICES))
    assert measured.keys() == expected.keys()
    for name, values in expected.items():
        assert np.linalg.norm(measured[name] - values) < 1e-3 * np.linalg.norm(values), name


def test_the_input_moments_are_those_of_the_stock_layers_inputs(machine, llama, monkeypatch):
    examples = oracle.one_example(list(range(10, 75)))  # Its 64 inputs need no padding.
    stock = oracle.stock_model(llama, bits=4)
    module = "model.layers.0.mlp.down_proj"
    inputs = []
    stock.get_submodule(module).register_forward_pre_hook(lambda _, args: inputs.append(args[0][0]))
    with torch.no_grad():
        oracle.stock_logits(stock, examples.tokens[:-1])
    spans = np.pad(inputs[0].numpy(), ((0, 0), (0, 64))).reshape(64, 2, 128).swapaxes(0, 1)

    measured = {}
    probe = InputProbe({f"{module}.weight": (1, 2, 128, 128)}, lambda _, sums: measured.update(sums))
    with loaded(llama, machine, monkeypatch) as engine, engine.model_runner.probed(probe):
        engine.results(Supervised(), examples)
    (moments,) = measured.values()
    assert moments.token_counts.tolist() == [64]
    np.testing.assert_allclose(moments.grams[0], spans.swapaxes(1, 2) @ spans, rtol=1e-3, atol=1e-3)
