"""Adapters and heads from other tools give those tools' numbers, or are refused."""

import dataclasses
import json

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import save_file

import macft
from macft import MacftError
from macft.adapters import peft_config
from macft.adapters.source import open_source
from tests.support import oracle, samples, tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = [5, 9, 300, 7, 9, 11, 0]


def adapted(model, folder, **settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | settings))
    for value in model.parameters():
        value.data += 0.05 * torch.randn_like(value) * value.requires_grad
    model.save_pretrained(folder)
    return model.eval()


def assert_same_logits(folder, model, machine):
    with oracle.Harness(open_source(str(folder)), machine) as harness, torch.no_grad():
        expected = oracle.stock_logits(model, TOKENS)[:-1]
        np.testing.assert_allclose(harness.logits(oracle.one_example(TOKENS)), expected, atol=2e-4)


def change_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "qwen2"], ids=["tied", "untied"])
@pytest.mark.parametrize("change", [3, -4], ids=["grown", "trimmed"])
@pytest.mark.parametrize(
    "settings", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"target_modules": ["q_proj", "lm_head"]}], ids=str
)
def test_a_resized_vocabulary_gives_pefts_logits(family, change, settings, tiny_model, machine, tmp_path):
    model = oracle.stock_model(tiny_model(family))
    model.resize_token_embeddings(tiny.VOCABULARY + change, mean_resizing=False)
    if change > 0 and family == "qwen2" and "target_modules" in settings:
        settings = {"target_modules": ["q_proj", "lm_head", "embed_tokens"]}
    model = adapted(model, tmp_path / "theirs", **settings)
    assert_same_logits(tmp_path / "theirs", model, machine)
    if machine["backend"] == "torch":
        assert all(macft.export("theirs", to=to, out=to).check["library_gap"] < 1e-4 for to in ("peft", "hf"))


def test_a_vocabulary_that_is_too_small_for_the_tokenizer_is_another_models(llama, tmp_path):
    model = oracle.stock_model(llama)
    model.resize_token_embeddings(400)
    adapted(model, tmp_path / "theirs", modules_to_save=["lm_head"])
    with pytest.raises(MacftError, match=r"for 400 tokens.*another base"):
        open_source("theirs")


@pytest.mark.parametrize("start", [False, "gaussian", "orthogonal", "mica", "nora"])
def test_each_start_that_is_taken_leaves_the_base_alone(start, llama, tmp_path):
    model = adapted(oracle.stock_model(llama), tmp_path / "theirs", init_lora_weights=start)
    assert_same_logits(tmp_path / "theirs", model, {"backend": "torch", "device": "cpu"})


@pytest.mark.parametrize(
    "changes",
    [
        *({"init_lora_weights": name} for name in ("astra", "pissa_niter_4", "OLoRA", "next_years")),
        *({key: {"on": True}} for key in ("kasa_config", "velora_config", "megatron_config", "next_years_config")),
        {"task_type": "QUESTION_ANS"},
        {"task_type": "SEQ_2_SEQ_LM"},
    ],
    ids=str,
)
def test_a_setting_that_may_change_the_model_is_refused_by_name(changes, llama, tmp_path):
    folder = oracle.saved(oracle.random_source(llama), tmp_path / "theirs")
    change_config(folder, **changes)
    ((key, value),) = changes.items()
    with pytest.raises(MacftError, match=f"(?i){value if isinstance(value, str) else key}"):
        open_source(str(folder))


def test_pefts_defaults_and_unset_settings_are_taken(tmp_path):
    defaults = json.loads(json.dumps(dataclasses.asdict(peft.LoraConfig())))
    assert peft_config.check_peft_config(tmp_path, defaults | {"next_years_config": None, "use_next": False}) is None


@pytest.mark.parametrize(
    ("keys", "scale"),
    [({"lora_layers": 2}, 20), ({"lora_layers": 2, "use_dora": False}, 10), ({"fine_tune_type": "lora"}, 10)],
    ids=["before mid-May 2024", "later in 2024", "today"],
)
def test_an_mlx_lm_adapter_has_the_scale_of_its_day(keys, scale, llama, tmp_path):
    module = "model.layers.1.self_attn.q_proj"
    tensors = {f"{module}.lora_a": np.ones((128, 8), np.float32), f"{module}.lora_b": np.ones((8, 128), np.float32)}
    save_file(tensors, tmp_path / "adapters.safetensors")
    config = {"model": str(llama), "lora_parameters": {"rank": 8, "alpha": 16, "scale": 10.0}} | keys
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert open_source(str(tmp_path)).adapter.scales == {module: scale}


@pytest.mark.parametrize(("family", "targets"), [("bert", ["query", "dense"]), ("llama", ["q_proj"])])
def test_an_adapter_for_features_gives_pefts_vectors(family, targets, tiny_model, machine, tmp_path):
    base = tiny_model(family)
    text = "the sea and the sky"
    bare = transformers.AutoModel.from_pretrained(base)
    model = adapted(bare, tmp_path / "theirs", task_type="FEATURE_EXTRACTION", target_modules=targets)
    tokens = transformers.AutoTokenizer.from_pretrained(base)(text, return_tensors="pt")["input_ids"]

    def vector(model):
        states = model(input_ids=tokens).last_hidden_state[0].detach()
        return (states[1:-1] if family == "bert" else states).mean(0)

    np.testing.assert_allclose(macft.load("theirs", machine=machine).embed([text])[0], vector(model), atol=1e-4)
    if family == "bert" and machine["backend"] == "torch":
        macft.export("theirs", to="peft", out="again")
        again = peft.PeftModel.from_pretrained(transformers.AutoModel.from_pretrained(base), "again").eval()
        np.testing.assert_allclose(vector(again), vector(model), atol=1e-5)


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_an_adapters_template_counts_without_a_vocabulary_beside_it(file, llama, train, tmp_path):
    template = "{% for m in messages %}### {{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}### assistant:{% endif %}"
    adapted(oracle.stock_model(llama), tmp_path / "theirs")
    content = template if file.endswith("jinja") else json.dumps({"chat_template": template})
    (tmp_path / "theirs" / file).write_text(content)
    run = train(lora__init="theirs", data__train=samples.chats(5), train__steps=1)
    for source in ("theirs", run):
        assert open_source(str(source)).model.tokenizer.library.chat_template == template
