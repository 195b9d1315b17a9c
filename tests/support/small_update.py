"""Prints, as JSON, how much log-probability an update of 1e-5 gains in each dtype and on each path.

This is a program of its own, since Triton chooses its interpreter when it is imported.
"""

import json
import sys
from functools import partial

import numpy as np
import torch

from macft.adapters.adapter import B
from macft.backends.torch.kernels.quantized_matmul import dequantize
from macft.backends.torch.layers.lora import LoraLinear
from macft.tasks.sft import Supervised
from tests.support import oracle
from tests.support.triton_without_gpu import give_the_interpreter_bfloat16

give_the_interpreter_bfloat16(setattr)
model, device = sys.argv[1:]
source = oracle.random_source(model, rank=16, alpha=32)
examples = oracle.random_examples((200,) * 4, shared=0)
start = {name: 0 * value if name.endswith(B) else value for name, value in source.adapter.tensors.items()}


def merged(linear, x):
    """The planted fault: the update is added to the weight, and the sum is rounded."""
    weight = dequantize(linear.frozen._replace(dtype=torch.float32))
    rounded_sum = (weight + linear.scale * linear.lora_b @ linear.lora_a).to(x.dtype)
    return (x.float() @ rounded_sum.float().T).to(x.dtype)


def harness(dtype, path="plain"):
    ours = oracle.Harness(source, {"backend": "torch", "device": device, "dtype": dtype}, 4)
    for module in torch.nn.ModuleList(ours.model_runner._model.blocks).modules():
        if isinstance(module, LoraLinear):
            module.uses_kernel = path == "kernel"
            if path == "merged":
                module.forward = partial(merged, module)
    return ours


def gain(ours):
    """Returns the targets' total log-probability after the update, less that before it."""
    targets = examples.tokens[examples.loss_mask]
    totals = []
    for tensors in (start, moved):
        ours.model_runner.load_state_dict("weights", tensors)
        logits = torch.from_numpy(ours.logits(examples)).double()
        totals.append(float(logits.log_softmax(1)[range(len(targets)), targets].sum()))
    return totals[1] - totals[0]


with harness("float32") as exact:
    exact.model_runner.load_state_dict("weights", start)
    grads = exact.gradient(Supervised(), examples)[1]
    # Adam's first step moves each value by the learning rate.
    moved = {name: value - np.float32(1e-5) * np.sign(grads[name]) for name, value in start.items()}
    gains = {"float32": gain(exact)}
for dtype in ("bfloat16", "float16"):
    for path in ("plain", "kernel", "merged"):
        with harness(dtype, path) as ours:
            gains[f"{dtype} {path}"] = gain(ours)
print(json.dumps(gains))
