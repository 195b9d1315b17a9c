"""The two sides of a gradient test: plain transformers plus PEFT, one row at a time, and macft's engine."""

from dataclasses import replace

import numpy as np
import peft
import torch
import transformers

from benchmarks.tiny_models import language_model_loader
from macft.adapters import expert_lora
from macft.adapters.adapter import B, new_adapter
from macft.adapters.classifier_head import new_head
from macft.adapters.metadata import AdapterMetadata
from macft.adapters.source import Source, open_source
from macft.adapters.writing import write_adapter
from macft.backends.choice import choose_device
from macft.backends.load_spec import LoadSpec
from macft.backends.placement import place
from macft.backends.process_group import SingleProcess
from macft.backends.runtime_config import RuntimeConfig
from macft.data.examples import ExampleBuilder, Tokens
from macft.models.base import open_model
from macft.models.embeddings import Embeddings
from macft.models.weights.quantization import dequantize, quantize
from macft.recipe import Lora, Machine
from macft.runtime.engine import Engine, LocalBatch
from macft.tasks.registry import TASKS
from macft.tasks.task import StepBatch
from tests.support.tiny import VOCABULARY

_FIRST_ORDINARY_TOKEN = 3
_QUANTIZATION_GROUP = 64


# Inputs for both sides.


def random_source(folder, labels=None, task="classify", **lora):
    """Returns an adapter as training might leave it. With B at zero, as it starts, A would get no gradient."""
    model = open_model(str(folder))
    random = np.random.default_rng(1)
    adapter = new_adapter(model.spec, Lora(**{"rank": 4, "alpha": 6} | lora), 0)
    tensors = dict(adapter.tensors)
    for name, value in adapter.tensors.items():
        if name.endswith(B):
            tensors[name] = random.normal(0, 0.05, value.shape).astype(np.float32)
    adapter = replace(adapter, tensors=tensors)
    if not labels:
        return Source(model, adapter, AdapterMetadata())

    output = TASKS[task].output
    head = {}
    for name, value in new_head(model.spec, output, len(labels), 0).items():
        head[name] = random.normal(0, 0.1, value.shape).astype(np.float32)
    metadata = AdapterMetadata(task, output=output, labels=list(labels), pad_token_id=1)
    return Source(model, adapter.with_head(head, output), metadata)


def saved(source, folder):
    """Writes the source as a PEFT adapter, and returns its folder."""
    folder.mkdir(exist_ok=True)
    write_adapter(folder, source)
    return folder


def random_examples(lengths=(31, 9, 40, 22, 31), shared=6, pooled=None, seed=0):
    """Returns rows that share their first `shared` tokens. `pooled` is the position that a classifier reads."""
    random = np.random.default_rng(seed)
    builder = ExampleBuilder()
    prefix = random.integers(_FIRST_ORDINARY_TOKEN, VOCABULARY, shared).tolist()
    share_with_loss = 0.6 if pooled is None else 0
    for row, length in enumerate(lengths):
        token_ids = prefix + random.integers(_FIRST_ORDINARY_TOKEN, VOCABULARY, length).tolist()
        loss_mask = random.random(length) < share_with_loss
        loss_mask[0] = False
        loss_mask[-1 if pooled is None else pooled] = True
        builder.add(row, Tokens(token_ids[:length], bytearray(loss_mask.tobytes())))
    return builder.build()


def one_example(tokens):
    """Returns a single example with a loss on every token but the first."""
    builder = ExampleBuilder()
    builder.add(0, Tokens(tokens, bytearray([0] + [1] * (len(tokens) - 1))))
    return builder.build()


def has_experts(folder):
    return any(block.experts for block in open_model(str(folder)).spec.blocks)


# The reference: transformers and PEFT.


def stock_model(base, adapter=None, labels=None, bits=None):
    """Loads the model in transformers, in float32. With `bits`, its weights are rounded as macft quantizes them."""
    config = transformers.AutoConfig.from_pretrained(base)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    if labels:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            base, num_labels=len(labels), ignore_mismatched_sizes=True, **options
        )
    else:
        model = language_model_loader(config).from_pretrained(base, **options)
    if bits:
        _round_weights(model, base, bits)
    if adapter:
        vocab_size = open_source(str(adapter), str(base)).model.spec.vocab_size
        if vocab_size > config.get_text_config().vocab_size:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device="cpu")
    return model.eval()


def _round_weights(model, base, bits):
    for block in open_model(str(base)).spec.blocks:
        for path in block.linears:
            linear = model.get_submodule(f"{block.prefix}.{path}")
            _round_weight(linear, linear.weight, bits)
        for path in block.fused_experts:
            name = f"{block.prefix}.{path}"
            experts = model.get_submodule(name.rpartition(".")[0])
            _round_weight(experts, model.get_parameter(name), bits)


def _round_weight(module, weight, bits):
    is_transposed = getattr(module, "is_transposed", False) or type(module).__name__ == "Conv1D"
    values = weight.data.mT if is_transposed else weight.data
    if values.shape[-1] % _QUANTIZATION_GROUP == 0:
        quantized = quantize(values.contiguous().numpy(), bits)
        values.copy_(torch.from_numpy(dequantize(quantized)))


def stock_logits(model, tokens):
    input_ids = torch.tensor([[int(token) for token in tokens]])
    return model(input_ids=input_ids, use_cache=False).logits[0]


def stock_answer(model, prompt, count):
    """Generates `count` tokens greedily, with a whole forward pass for each and no KV cache."""
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            tokens.append(int(stock_logits(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def stock_loss(model, examples):
    """Returns the mean cross-entropy over the tokens in the loss mask."""
    total = 0
    for index in range(len(examples)):
        (span,) = examples.spans(index)
        tokens = torch.tensor(examples.tokens[span]).long()
        loss_mask = torch.tensor(examples.loss_mask[span])
        losses = torch.nn.functional.cross_entropy(stock_logits(model, tokens)[:-1], tokens[1:], reduction="none")
        total = total + losses[loss_mask[1:]].sum()
    return total / int(examples.loss_mask.sum())


def stock_gradients(model):
    """Returns the gradients after a backward pass, under the names that a saved adapter has."""
    gradients = {}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            name = name.removeprefix("base_model.model.")
            name = name.replace(".modules_to_save", "").replace(".default", "")
            name = name.replace("magnitude_vector.weight", "magnitude_vector")
            gradients[name] = parameter.grad.numpy()
    return gradients


# macft.


class _HarnessEngine(Engine):
    """The real engine, which takes its batcher and its embeddings from a harness, where a test may replace them."""

    def __init__(self, load_spec, harness):
        # With no leaner settings to fall back on, a test that runs out of memory fails.
        super().__init__(load_spec, RuntimeConfig(), lambda _: None, SingleProcess())
        self._harness = harness
        self._shares_prefixes = True

    def reconfigure(self, runtime, shares_prefixes):
        """Spares a test from loading the model again for each of its settings."""
        self._shares_prefixes = shares_prefixes
        self._configure(runtime)

    def batcher(self, shift):
        return self._harness.batcher(shift, self._shares_prefixes)

    @property
    def embeddings(self):
        return self._harness.embeddings


class Harness:
    """A source that is loaded in the engine that training uses, on a device that a test may change."""

    def __init__(self, source, machine, bits=None, dropout=0.0, stream=0, layers=None, **device_changes):
        self.device = replace(choose_device(Machine(**machine)), **device_changes)
        weights = source.model.weights(bits)
        self.spec = weights.spec
        self.embeddings = Embeddings(weights)
        placement = place(self.spec, self.device, stream, layers)
        load_spec = LoadSpec(weights, source.adapter, self.device, source.has_lm_head, dropout, placement)
        self.engine = _HarnessEngine(load_spec, self)
        self.model_runner = self.engine.model_runner

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.engine.close()

    def batcher(self, shift, share=True):
        return replace(self.device.batcher(self.spec, shift), share=share, image_features=self.engine.image_features)

    def gradient(self, task, examples, share=True, loss_scale=1.0, seed=None, repeats=1, step=None, **runtime):
        """Returns the loss of one step and its gradients, under PEFT's names.

        share: whether a prefix that rows have in common is computed once.
        seed: for dropout.
        repeats: how often the step is computed, for paths that change after their first use.
        step: the step's examples. By default, all.
        runtime: fields of `RuntimeConfig`.
        """
        indices = step or list(range(len(examples)))
        batch = LocalBatch(StepBatch(task, examples, indices), indices, seed)
        self.engine.reconfigure(RuntimeConfig(**runtime), share)
        for _ in range(repeats):
            self.engine.zero_grad()
            totals = self.engine.compute_gradient(batch, loss_scale)
        gradients = expert_lora.to_peft(self.engine.state_dict("gradient"))
        return float(totals["loss"]), {name: value / loss_scale for name, value in gradients.items()}

    def logits(self, examples):
        """Returns the logits that predict the tokens in the loss mask: (positions, vocab_size)."""
        batcher = self.batcher(1)
        arrangement = batcher.arrange(examples, range(len(examples)))
        logits = self.model_runner.logits(batcher.fill(arrangement, self.embeddings, None))
        return logits[: arrangement.loss_position_count]


def assert_same_gradient(found, expected, tolerance=1e-4):
    """Compares two pairs of a loss and its gradients. The tolerance is relative, for each tensor."""
    loss, gradients = found
    expected_loss, expected_gradients = expected
    assert abs(loss - expected_loss) <= tolerance * abs(expected_loss)
    assert gradients.keys() == expected_gradients.keys()
    for name, value in expected_gradients.items():
        assert np.linalg.norm(value) > 0, name
        assert np.linalg.norm(gradients[name] - value) <= tolerance * np.linalg.norm(value), name
