"""Plain transformers plus PEFT, one row at a time, and macft's backends on the same rows."""

from dataclasses import replace

import numpy as np
import peft
import torch
import transformers

from benchmarks.tiny_models import language_model_loader
from macft.adapters import expert_lora
from macft.adapters.adapter import B, new_adapter, new_head
from macft.adapters.source import AdapterMetadata, Source, open_source
from macft.adapters.writing import write_adapter
from macft.backends.choice import choose_device, load_model_runner
from macft.backends.model_runner import LoadSpec, RuntimeConfig
from macft.backends.placement import place
from macft.data.examples import ExampleBuilder, Tokens
from macft.models.base import open_model
from macft.models.embeddings import Embeddings
from macft.models.weights.quantization import dequantize, quantize
from macft.recipe import Lora, Machine
from tests.support.tiny import VOCABULARY


def random_source(folder, labels=None, task="classify", **lora):
    """An adapter as training might leave it: with B at zero, A would get no gradient."""
    model, random = open_model(str(folder)), np.random.default_rng(1)
    adapter = new_adapter(model.architecture, Lora(**{"rank": 4, "alpha": 6} | lora), 0)
    tensors = {
        name: random.normal(0, 0.05, value.shape).astype(np.float32) if name.endswith(B) else value
        for name, value in adapter.tensors.items()
    }
    adapter = replace(adapter, tensors=tensors)
    if not labels:
        return Source(model, adapter, AdapterMetadata())
    head = {
        name: random.normal(0, 0.1, v.shape).astype(np.float32)
        for name, v in new_head(model.architecture, len(labels), 0).items()
    }
    return Source(model, adapter.with_head(head), AdapterMetadata(task, labels=list(labels), pad_token_id=1))


def saved(source, folder):
    folder.mkdir(exist_ok=True)
    write_adapter(folder, source)
    return folder


def random_examples(lengths=(31, 9, 40, 22, 31), shared=6, pooled=None, seed=0):
    """Rows behind a common prefix. `pooled` is the place that a classifier reads."""
    random, builder = np.random.default_rng(seed), ExampleBuilder()
    prefix = random.integers(3, VOCABULARY, shared).tolist()
    for row, length in enumerate(lengths):
        ids = (prefix + random.integers(3, VOCABULARY, length).tolist())[:length]
        trained = random.random(length) < (0.6 if pooled is None else 0)
        trained[0], trained[-1 if pooled is None else pooled] = False, True
        builder.add(row, Tokens(ids, bytearray(trained.tobytes())))
    return builder.build()


def one_example(tokens):
    builder = ExampleBuilder()
    builder.add(0, Tokens(tokens, bytearray([0] + [1] * (len(tokens) - 1))))
    return builder.build()


def stock_model(base, adapter=None, labels=None, bits=None):
    config = transformers.AutoConfig.from_pretrained(base)
    loader = transformers.AutoModelForSequenceClassification if labels else language_model_loader(config)
    head = {"num_labels": len(labels), "ignore_mismatched_sizes": True} if labels else {}
    model = loader.from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager", **head
    )
    for block in open_model(str(base)).architecture.blocks if bits else ():
        for path in [*block.linears, *block.fused_experts]:
            name = f"{block.prefix}.{path}"
            owner = model.get_submodule(name if path in block.linears else name.rpartition(".")[0])
            weight = owner.weight if path in block.linears else model.get_parameter(name)
            is_transposed = getattr(owner, "is_transposed", False) or type(owner).__name__ == "Conv1D"
            values = weight.data.mT if is_transposed else weight.data
            if values.shape[-1] % 64 == 0:
                values.copy_(torch.from_numpy(dequantize(quantize(values.contiguous().numpy(), bits))))
    if (
        adapter
        and (size := open_source(str(adapter), str(base)).model.architecture.vocab_size)
        > config.get_text_config().vocab_size
    ):
        model.resize_token_embeddings(size, mean_resizing=False)
    return (
        peft.PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device="cpu") if adapter else model
    ).eval()


def stock_logits(model, tokens):
    return model(input_ids=torch.tensor([list(map(int, tokens))]), use_cache=False).logits[0]


def stock_answer(model, prompt, count):
    """Greedy, from whole forward passes."""
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            tokens.append(int(stock_logits(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def stock_loss(model, examples):
    total = 0
    for index in range(len(examples)):
        (span,) = examples.spans(index)
        tokens, trained = torch.tensor(examples.tokens[span]).long(), torch.tensor(examples.loss_mask[span])
        losses = torch.nn.functional.cross_entropy(stock_logits(model, tokens)[:-1], tokens[1:], reduction="none")
        total = total + losses[trained[1:]].sum()
    return total / int(examples.loss_mask.sum())


def stock_gradients(model):
    return {
        name.removeprefix("base_model.model.")
        .replace(".modules_to_save", "")
        .replace(".default", "")
        .replace("magnitude_vector.weight", "magnitude_vector"): value.grad.numpy()
        for name, value in model.named_parameters()
        if value.grad is not None
    }


class Harness:
    def __init__(self, source, machine, bits=None, dropout=0.0, stream=0, layers=None, **device_changes):
        self.device = replace(choose_device(Machine(**machine)), **device_changes)
        weights = source.model.weights(bits)
        self.architecture, self.embeddings = weights.architecture, Embeddings(weights)
        placement = place(self.architecture, self.device, stream, layers)
        self.backend = load_model_runner(
            LoadSpec(weights, source.adapter, self.device, source.has_lm_head, dropout, placement)
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.backend.close()

    def batcher(self, shift, share=True):
        return replace(self.device.batcher(self.architecture, shift), share=share)

    def gradient(self, task, examples, share=True, loss_scale=1.0, seed=None, repeats=1, step=None, **runtime):
        batcher, step = self.batcher(task.shift, share), step or list(range(len(examples)))
        self.backend.configure(settings := RuntimeConfig(**runtime))
        for _ in range(repeats):
            self.backend.discard()
            for part in batcher.split(examples, step, settings.micro_batch_tokens):
                arranged = batcher.arrange(examples, part)
                objective = task.objective(examples, part, step, len(arranged.loss_positions))
                self.backend.accumulate(batcher.fill(arranged, self.embeddings, objective, seed), loss_scale)
        loss = float(self.backend.wait()["loss"])
        grads = expert_lora.to_peft(self.backend.state("gradient"))
        return loss, {name: value / loss_scale for name, value in grads.items()}

    def logits(self, examples):
        """At the positions that predict a trained token."""
        batcher = self.batcher(1)
        arranged = batcher.arrange(examples, range(len(examples)))
        return self.backend.logits(batcher.fill(arranged, self.embeddings, None))[: arranged.loss_position_count]


def assert_same_gradient(found, expected, tolerance=1e-4):
    assert abs(found[0] - expected[0]) <= tolerance * abs(expected[0])
    assert found[1].keys() == expected[1].keys()
    for name, value in expected[1].items():
        assert np.linalg.norm(value) > 0, name
        assert np.linalg.norm(found[1][name] - value) <= tolerance * np.linalg.norm(value), name


def has_experts(folder):
    return any(block.experts for block in open_model(str(folder)).architecture.blocks)
