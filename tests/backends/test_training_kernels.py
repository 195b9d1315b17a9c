"""The operations that keep a training block's kernels few on Metal give what the plain ones give."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pytest

from macft.backends.choice import choose_device
from macft.backends.devices import FastPath
from macft.backends.self_check import runner
from macft.data.batching.layouts import as_row_groups
from macft.data.batching.padding import COARSE, FINE, round_up
from macft.data.batching.prefix_tree import TokenSequence, build_prefix_tree
from macft.recipe import Machine
from macft.recipe_files import load_recipe
from macft.tasks.sft import Supervised
from macft.training.setup import set_up
from tests.support import oracle
from tests.support.machines import MLX

mx = pytest.importorskip("mlx.core")
import mlx.nn as nn  # noqa: E402

from benchmarks import metal  # noqa: E402
from benchmarks.kernel_counts import counting  # noqa: E402
from macft.backends.mlx import row_groups  # noqa: E402
from macft.backends.mlx.arrays import split  # noqa: E402
from macft.backends.mlx.kernels import lora  # noqa: E402
from macft.backends.mlx.layers import convolution  # noqa: E402


def normal(random, *shape):
    return mx.array(random.normal(size=shape).astype(np.float32))


def assert_same_with_gradients(ours, theirs, inputs, grad):
    our_results = chain(*mx.vjp(ours, inputs, [grad]))
    their_results = chain(*mx.vjp(theirs, inputs, [grad]))
    for actual, expected in zip(our_results, their_results, strict=True):
        assert mx.linalg.norm(actual - expected) <= 1e-5 * mx.linalg.norm(expected)


def with_unlike_layers(source):
    """Gives k_proj another rank than its siblings, and up_proj another scale than gate_proj."""
    tensors = dict(source.adapter.tensors)
    for name, tensor in tensors.items():
        if "k_proj.lora_A" in name:
            tensors[name] = tensor[:2]
        elif "k_proj.lora_B" in name:
            tensors[name] = tensor[:, :2]
    scales = {name: scale * (3 if "up_proj" in name else 1) for name, scale in source.adapter.scales.items()}
    return replace(source, adapter=replace(source.adapter, tensors=tensors, scales=scales))


@pytest.mark.slow_except("float32-False")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.06), ("float16", 0.008)])
def test_fused_lora_gives_the_plain_gradient(dtype, tolerance, compiled, llama, as_on_a_mac):
    source = with_unlike_layers(oracle.random_source(llama))
    examples = oracle.random_examples()
    with oracle.Harness(source, MLX, 4, failed=frozenset({FastPath.FUSED_LORA})) as plain:
        expected = plain.gradient(Supervised(), examples)
    with oracle.Harness(source, MLX, 4, dtype=dtype) as fused:
        for recompute in (0, 2):
            actual = fused.gradient(Supervised(), examples, compile=compiled, strict=True, recompute=recompute)
            oracle.assert_same_gradient(actual, expected, tolerance)


def test_a_wrong_addmm_is_found_and_not_used(monkeypatch):
    monkeypatch.setattr(lora, "_scaled_matmul", lambda a, b, _scale: a @ b)
    device, _ = runner.run_checks(choose_device(Machine(**MLX)), compiles=False, cuda_graphs=False, use_cache=False)
    assert device.failed == {FastPath.FUSED_LORA}


@pytest.mark.parametrize("rounding", [FINE, COARSE])
def test_row_groups_give_each_sequence_what_it_has_alone(rounding):
    """A running sum stands for causal attention: each output reads its own query, and all the keys up to it."""
    took_gathers = set()
    for seed in range(24):
        random = np.random.default_rng(seed)
        prefix = random.integers(2, size=random.choice([0, 3, 80]))
        lengths = random.choice([1, 8, 32, 70], size=random.choice([1, 2, 5]))
        rows = [np.concatenate([prefix, random.integers(3, size=length)]) for length in lengths]
        tree = build_prefix_tree([TokenSequence(row, np.zeros(1, int)) for row in rows], share=seed % 3 > 0)
        size = round_up(tree.token_count, *rounding.tokens)
        layout = row_groups.upload_row_groups(as_row_groups(tree, size, True, rounding))
        took_gathers.add("indices" in layout)

        def by_groups(q, k, layout=layout, tree=tree):
            queries = row_groups.queries_by_group(layout, q, mx.float32)
            keys = row_groups.keys_by_group(layout, k, mx.float32)
            outputs = [q * mx.cumsum(k, axis=2)[:, :, -q.shape[2] :] for q, k in zip(queries, keys)]
            return row_groups.outputs_by_token(layout, outputs, mx.float32)[: tree.token_count]

        def by_sequences(q, k, tree=tree, size=size):
            sees = np.zeros((tree.token_count, size), np.float32)
            for tokens in tree.flat_indices:
                sees[np.ix_(tokens, tokens)] = np.tri(len(tokens))
            return q[: tree.token_count] * mx.einsum("tk,khd->thd", mx.array(sees), k)

        inputs = [normal(random, size, 2, 3), normal(random, size, 2, 3)]
        assert_same_with_gradients(by_groups, by_sequences, inputs, normal(random, tree.token_count, 2, 3))
    assert took_gathers == {False, True}


@pytest.mark.parametrize("pieces", [2, 10, 11, 40])
def test_the_gradient_of_a_split_is_one_concatenation(pieces):
    x = mx.ones((pieces, 4))
    grads = [mx.array([[float(number)] * 4]) for number in range(pieces)]
    mx.eval(x, grads)
    with counting() as counts:
        _, (grad,) = mx.vjp(lambda x: split(x, [1] * pieces), [x], grads)
        mx.eval(grad)
    assert counts.by_primitive == {"Concatenate": 1}
    assert grad[:, 0].tolist() == list(range(pieces))


@pytest.mark.parametrize(("taps", "length"), [(4, 23), (3, 3), (1, 5)])
def test_the_depthwise_convolution_is_mlxs_and_never_pads_or_flips_in_its_kernel(taps, length):
    random = np.random.default_rng(taps)
    inputs = [normal(random, 2, length, 6), normal(random, 6, taps, 1)]
    grad = normal(random, 2, length - taps + 1, 6)
    assert_same_with_gradients(convolution.depthwise_conv1d, lambda x, w: mx.conv1d(x, w, groups=6), inputs, grad)

    def settings_of_the_gradient(function):
        records = []
        mx.export_function(records.append, lambda *inputs: mx.vjp(function, inputs, [grad])[1], *inputs)
        return [record["arguments"] for record in records if record.get("name") == "Convolution"]

    # They are the strides, the padding at each end, both dilations, the groups, and whether the filter is flipped.
    assert settings_of_the_gradient(convolution.depthwise_conv1d) == [[[1], [0], [0], [1], [1], 6, False]]
    assert not convolution.is_plain_depthwise(nn.Conv1d(6, 6, taps, padding=1, groups=6))
    assert not convolution.is_plain_depthwise(nn.Conv1d(6, 12, taps, groups=6))


@pytest.mark.slow
def test_a_training_block_takes_at_most_a_fifth_more_kernels_than_in_mlx_lm(tiny_model, chats):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    models = [tiny_model(num_hidden_layers=layers, **sizes) for layers in (metal.FEW_LAYERS, metal.MANY_LAYERS)]
    setups = [set_up(load_recipe({"model": model, "data.train": chats})) for model in models]

    def kernels(library):
        shallow, deep = (metal.count_steps(library, setup, 1, with_optimizer=False) for setup in setups)
        return metal.per_block(shallow.kernels, deep.kernels, 1)

    assert 50 < kernels(metal.with_macft) <= 1.2 * kernels(metal.with_mlx_lm)
