"""Another trainer's config is recognised, and its error holds a recipe that macft accepts."""

import textwrap

import pytest

import macft
from macft.recipe import flattened
from macft.recipe_files import load_recipe

MLX_LM = """
model: org/model
train: true
data: org/rows
num_layers: -1
batch_size: 2
grad_accumulation_steps: 4
iters: 600
steps_per_eval: 200
learning_rate: 2e-5
optimizer: muon
grad_checkpoint: true
lora_parameters: {rank: 4, scale: 10.0, dropout: 0.05, keys: [self_attn.q_proj, self_attn.v_proj]}
"""
AXOLOTL = """
base_model: org/model
load_in_4bit: true
load_in_8bit: false
adapter: qlora
rl: dpo
datasets: [{path: org/rows, type: chat_template.default}]
val_set_size: 0.05
sequence_len: 1024
lora_r: 32
lora_alpha: 16
lora_target_linear: true
lora_model_dir:
micro_batch_size: 2
gradient_accumulation_steps: 3
num_epochs: 4
lr_scheduler: cosine
warmup_steps: 10
wandb_project: trials
hf_token: hf_secret
"""
LLAMA_FACTORY = """
model_name_or_path: org/model
stage: dpo
pref_loss: orpo
finetuning_type: lora
lora_rank: 4
lora_target: q_proj,v_proj
dataset: rows
cutoff_len: 512
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 5.0e-6
num_train_epochs: 2.0
max_steps: -1
lr_scheduler_type: polynomial
"""


def error_for(text, tmp_path):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(macft.MacftError) as raised:
        load_recipe(tmp_path / "config.yaml")
    return str(raised.value)


@pytest.mark.parametrize(
    ("config", "trainer", "untranslated", "expected"),
    [
        (
            MLX_LM,
            "mlx-lm",
            "optimizer",
            {"lora.rank": 4, "lora.alpha": 40, "lora.layers": "all", "train.batch_size": 8, "train.steps": 150}
            | {"train.eval_every": 50, "train.learning_rate": 2e-5, "data.train": "org/rows", "lora.dropout": 0.05},
        ),
        (
            AXOLOTL,
            "Axolotl",
            "hf_token",
            {"task": "dpo", "quantize": 4, "method": "lora", "data.train": "org/rows", "data.valid": 0.05}
            | {"lora.rank": 32, "train.batch_size": 6, "train.warmup": 10, "wandb": "trials", "lora.init": None},
        ),
        (
            LLAMA_FACTORY,
            "LLaMA-Factory",
            "lr_scheduler_type",
            {"task": "orpo", "quantize": "none", "lora.alpha": 8, "lora.targets": ["q_proj", "v_proj"]}
            | {"train.batch_size": 8, "train.steps": None, "train.epochs": 2, "data.max_length": 512},
        ),
    ],
    ids=["mlx-lm", "axolotl", "llama-factory"],
)
def test_the_error_holds_the_same_settings_as_a_recipe(config, trainer, untranslated, expected, tmp_path):
    opening, recipe, closing = error_for(config, tmp_path).split("\n\n")
    assert f"is a config of {trainer}." in opening
    assert closing.endswith(f"These are not translated: {untranslated}.") and "hf_secret" not in recipe + closing

    (tmp_path / "recipe.yaml").write_text(textwrap.dedent(recipe))
    settings = flattened(load_recipe(tmp_path / "recipe.yaml"))
    assert {key: settings[key] for key in expected} == expected and settings["model"] == "org/model"


@pytest.mark.parametrize(
    ("lines", "warmup"),
    [("warmup_steps: 0", "0"), ("warmup_ratio: 0", "0"), ("warmup_steps: 0\nwarmup_ratio: 0.1", "0.1")],
)
def test_no_warm_up_is_not_left_to_macfts_default(lines, warmup, tmp_path):
    assert f"warmup: {warmup}\n" in error_for(LLAMA_FACTORY + lines, tmp_path)


def translated(config, tmp_path):
    """Returns the settings of the recipe in the error, and the remarks after it."""
    _, recipe, remarks = error_for(config, tmp_path).split("\n\n")
    (tmp_path / "recipe.yaml").write_text(textwrap.dedent(recipe))
    return flattened(load_recipe(tmp_path / "recipe.yaml")), remarks


@pytest.mark.parametrize(
    ("lines", "expected", "remark"),
    [
        ("max_steps: 250\neval_steps: 0.05\nsave_steps: .5", {"train.eval_every": 13, "train.save_every": 125}, ""),
        ("eval_steps: 0.05\nsave_steps: 1e2", {"train.eval_every": "auto", "train.save_every": 100}, "0.05 times the"),
        ("eval_steps: 1\nsave_steps: 0.0", {"train.eval_every": 1, "train.save_every": "auto"}, ""),
        ("eval_steps: 50\neval_strategy: epoch", {"train.eval_every": "auto"}, "eval_steps"),
        ("max_steps: 40\nwarmup_ratio: 1.0", {"train.warmup": 40}, ""),
        ("warmup_steps: 0.0\nwarmup_ratio: 0.1", {"train.warmup": 0.1}, ""),
        ("{size}: 500", {"data.valid": "auto"}, "500 divided by the number of your rows"),
        ("{size}: 0.2", {"data.valid": 0.2}, ""),
        ("{size}: 0", {"data.valid": "none"}, ""),
        ("{size}: 0.0\n{valid}", {"data.valid": "org/test"}, ""),
    ],
)
@pytest.mark.parametrize("trainer", ["axolotl", "llama-factory"])
def test_fractions_and_counts_keep_their_meanings(trainer, lines, expected, remark, tmp_path):
    if trainer == "axolotl":
        config = "base_model: org/model\ndatasets: [{path: org/rows}]\n"
        config += lines.format(size="val_set_size", valid="test_datasets: [{path: org/test}]")
    else:
        config = "model_name_or_path: org/model\nstage: sft\ndataset: org/rows\n"
        config += lines.format(size="val_size", valid="eval_dataset: org/test")
    settings, remarks = translated(config, tmp_path)
    assert {key: settings[key] for key in expected} == expected and remark in remarks


def test_what_chooses_a_data_sets_rows_is_named_as_untranslated(tmp_path):
    config = AXOLOTL.replace("type: chat_template.default", "type: alpaca, name: fr, split: 'train[:10%]'")
    untranslated = error_for(config, tmp_path).partition("not translated:")[2]
    assert "datasets.name" in untranslated and "datasets.split" in untranslated and "type" not in untranslated


def test_one_stray_key_in_a_recipe_is_only_an_unknown_key(tmp_path):
    recipe = "model: org/model\ndata: {train: rows.jsonl}\ntrain: {epochs: 1}\niters: 100\n"
    assert error_for(recipe, tmp_path).startswith("Unknown recipe key iters.")


@pytest.mark.parametrize("value", ["nan", "1e999", "-3", "[a, b]", "{a: b}", "many"])
@pytest.mark.parametrize("config", [MLX_LM, AXOLOTL, LLAMA_FACTORY], ids=["mlx-lm", "axolotl", "llama-factory"])
def test_odd_values_still_give_the_explanation(config, value, tmp_path):
    keys = [line.partition(":")[0] for line in config.strip().splitlines()]
    assert "is a config of" in error_for("".join(f"{key}: {value}\n" for key in keys), tmp_path)
