"""Every verified family gives the logits and LoRA gradients of plain transformers plus PEFT."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

import macft
from macft.backends.decoding.sampling import Sampling
from macft.data.examples import sparse_labels
from macft.inference.loading import load_engine
from macft.models.portable_configs import config_in_both_spellings
from macft.models.spec import read_spec
from macft.recipe import Machine
from macft.tasks.classify import SingleLabel
from macft.tasks.multilabel import MultiLabel
from macft.tasks.sft import Supervised
from tests.support import oracle
from tests.support.generating import generated
from tests.support.machines import MLX, needs_mlx
from tests.support.tiny import DECODERS, ENCODERS, LLAMA3, PLAIN_DECODERS

LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "original_max_position_embeddings": 30}
LONGROPE |= {"short_factor": np.linspace(1, 2, 32).tolist(), "long_factor": np.linspace(2, 9, 32).tolist()}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
VARIANTS = {family: (family, {}) for family in DECODERS} | {
    "llama-gelu": ("llama", {"hidden_act": "gelu"}),
    "llama-biases-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}),
    "gpt2-relu": ("gpt2", {"activation_function": "relu"}),
    "granite-dense-rope": ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}),
    "nemotron-latent": ("nemotron_h", {"moe_latent_size": 64}),
    "phi-relu": ("phi", {"hidden_act": "relu"}),
    "phi3-gelu": ("phi3", {"hidden_act": "gelu"}),
    "phi3-longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 30}),
}


def in_older_spelling(folder, copy):
    shutil.copytree(folder, copy)
    config = config_in_both_spellings(read_spec(folder))
    config["torch_dtype"] = config.pop("dtype")
    text = config.get("text_config", config)
    if "rope_theta" in text and not {"llama_4_scaling_beta", "mrope_section"} & set(text["rope_parameters"]):
        del text["rope_parameters"]
    if config["model_type"] in PLAIN_DECODERS:
        config.pop("layer_types", None)
    (copy / "config.json").write_text(json.dumps(config))
    return copy


@pytest.mark.slow_except("llama", "gemma3_text", "qwen3_5_text", "qwen3_moe")
@pytest.mark.parametrize("variant", VARIANTS)
def test_decoder_matches_transformers_in_both_config_spellings(variant, tiny_model, machine, tmp_path):
    family, changes = VARIANTS[variant]
    folder = tiny_model(family, **changes)
    examples = oracle.random_examples()
    stock = oracle.stock_model(folder, oracle.saved(oracle.random_source(folder), tmp_path / "adapter"))
    loss = oracle.stock_loss(stock, examples)
    loss.backward()
    spans = [examples.spans(index)[0] for index in range(len(examples))]
    logits = torch.cat([oracle.stock_logits(stock, examples.tokens[s])[:-1][examples.loss_mask[s][1:]] for s in spans])

    for spelled in (folder, in_older_spelling(folder, tmp_path / "older")):
        with oracle.Harness(oracle.random_source(spelled), machine) as ours:
            np.testing.assert_allclose(ours.logits(examples), logits.detach().numpy(), atol=1e-4)
            oracle.assert_same_gradient(
                ours.gradient(Supervised(), examples), (loss.item(), oracle.stock_gradients(stock))
            )


@pytest.mark.slow_except("bert-classify", "llama-multilabel")
@pytest.mark.parametrize("exclusive", [True, False], ids=["classify", "multilabel"])
@pytest.mark.parametrize("family", [*ENCODERS, "llama", "phi", "qwen3_5", "gpt2"])
def test_classifier_matches_transformers(family, exclusive, tiny_model, machine, tmp_path):
    folder = tiny_model(family)
    labels = ["a", "b", "c"]
    weights = np.array([1.0, 2.5, 0.5])
    source = oracle.random_source(folder, labels)
    truth = np.eye(3, dtype=bool)[[0, 2, 1, 1, 0]] | (not exclusive and np.eye(3, dtype=bool)[[1, 2, 2, 0, 0]])
    examples = replace(oracle.random_examples(pooled=0 if family in ENCODERS else -1), labels=sparse_labels(truth))

    stock = oracle.stock_model(folder, oracle.saved(source, tmp_path / "adapter"), labels)
    logits = torch.stack([oracle.stock_logits(stock, examples.sequences(index)[0]) for index in range(5)])
    if exclusive:
        loss = torch.nn.CrossEntropyLoss(torch.tensor(weights).float())(logits, torch.tensor(truth.argmax(1)))
    else:
        loss = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(weights))(logits, torch.tensor(truth).float())
    loss.backward()

    with oracle.Harness(source, machine) as ours:
        actual = ours.gradient(
            (SingleLabel if exclusive else MultiLabel)(labels, class_weights=weights), examples, micro_batch_tokens=80
        )
    oracle.assert_same_gradient(actual, (loss.item(), oracle.stock_gradients(stock)))


@pytest.mark.slow_except("llama", "qwen3_5_text")
@pytest.mark.parametrize("variant", [*DECODERS, "phi3-longrope"])
def test_batched_generation_matches_whole_forward_passes(variant, tiny_model, machine, tmp_path):
    folder = tiny_model(VARIANTS[variant][0], **VARIANTS[variant][1])
    source = oracle.random_source(folder)
    shared = list(range(5, 23))
    prompts = [[*shared, *range(40, 47)], [*shared, 60], [*shared, 70, 71, 72], [9], [*shared, 80, 81]]
    counts = [10, 2, 5, 4, 3]
    with closing(load_engine(source, Machine(**machine, micro_batch_tokens=16))) as engine:
        actual = generated(engine, prompts, [Sampling(count) for count in counts], max_rows=3)
    stock = oracle.stock_model(folder, oracle.saved(source, tmp_path / "adapter"))
    assert actual == [oracle.stock_answer(stock, prompt, count) for prompt, count in zip(prompts, counts)]


@needs_mlx
@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["FacebookAI/xlm-roberta-base", "distilbert/distilbert-base-uncased", "answerdotai/ModernBERT-base"]
)
def test_real_encoders_match_transformers_on_mlx(name):
    from transformers import AutoModel, AutoTokenizer

    texts = ["The ship sails at dawn.", "Makanannya enak sekali, tetapi pelayanannya lambat."]
    with macft.load(name, machine=MLX) as model:
        actual = model.embed(texts)
    stock = AutoModel.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    expected = [stock(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, 1:-1].mean(0) for text in texts]
    np.testing.assert_allclose(actual, torch.stack(expected).detach().numpy(), atol=1e-3)


@pytest.mark.hub
def test_real_gpt2_gives_transformers_loss(machine):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "openai-community/gpt2"
    text = "The ship sails at dawn, and the crew is glad to leave the harbour. " * 5
    with macft.load(name, machine=machine) as model:
        actual = model.evaluate([{"text": text}])["loss"]
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(text + tokenizer.eos_token, return_tensors="pt").input_ids
    assert actual == pytest.approx(
        AutoModelForCausalLM.from_pretrained(name)(tokens, labels=tokens).loss.item(), rel=1e-4
    )
