"""Recognises a config of mlx-lm, Axolotl or LLaMA-Factory, and says what its settings are in macft.

It is translated for the user to read, and is never run: these trainers' defaults and losses differ from macft's.
"""

import math
import textwrap
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import yaml

from macft.errors import listing
from macft.recipe import KEYS, SECTIONS, Settings, nested

_MAX_VALUE_LENGTH = 200
_MAX_KEYS_LISTED = 60
_NEARLY_ALL = 0.9999
_TRUE = ("true", "yes", "on")

# Axolotl and LLaMA-Factory both pass these on to transformers' Trainer or to PEFT.
_TRAINER_KEYS = {
    "output_dir": "output",
    "seed": "seed",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "learning_rate": "train.learning_rate",
    "weight_decay": "train.weight_decay",
    "max_grad_norm": "train.max_grad_norm",
}
# Each interval's key in macft, and the keys by which Trainer is told whether to follow it.
_TRAINER_INTERVALS = {
    "eval_steps": ("train.eval_every", ("eval_strategy", "evaluation_strategy")),
    "save_steps": ("train.save_every", ("save_strategy",)),
}
# macft tells a data set's format and layout from its content.
_UNNEEDED_DATASET_KEYS = ("path", "type", "ds_type")
_AXOLOTL_TASKS = {"dpo": "dpo", "orpo": "orpo", "kto": "kto", "grpo": "grpo"}
_SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant": "constant", "constant_with_warmup": "constant"}
# What macft's planner chooses, or what it always does.
_UNNEEDED_KEYS = {
    *("train", "do_train", "bf16", "fp16", "tf32", "flash_attention", "flash_attn", "attn_implementation"),
    *("grad_checkpoint", "gradient_checkpointing", "sample_packing", "packing", "pad_to_sequence_len"),
    *("logging_steps", "steps_per_report", "plot_loss", "resume_from_checkpoint", "dataset_prepared_path"),
    *("overwrite_cache", "preprocessing_num_workers", "per_device_eval_batch_size", "model_type", "tokenizer_type"),
}


class _Translation:
    """Takes keys out of a foreign config, and collects the settings that they stand for."""

    def __init__(self, config: Mapping[str, object]) -> None:
        self.rest = dict(config)
        """The keys that have not been translated."""
        self.settings: Settings = {}
        self.remarks: list[str] = []

    def rename(self, names: Mapping[str, str]) -> None:
        for foreign_key, key in names.items():
            if foreign_key in self.rest:
                self.settings[key] = self.rest.pop(foreign_key)

    def choose(self, foreign_key: str, key: str, choices: Mapping[str, str]) -> None:
        """Translates a value that macft has a counterpart for. Any other leaves the key untranslated."""
        value = str(self.rest.get(foreign_key)).lower()
        if value in choices:
            self.settings[key] = choices[value]
            del self.rest[foreign_key]

    def flag(self, foreign_key: str) -> bool:
        return str(self.rest.pop(foreign_key, "")).lower() in _TRUE

    def number(self, foreign_key: str, default: float) -> float:
        """Takes a positive number. Anything else is left untranslated, and gives the trainer's default."""
        value = _as_number(self.rest.get(foreign_key))
        if not 0 < value < 1e9:
            return default
        del self.rest[foreign_key]
        return value

    def amount(self, foreign_key: str) -> float:
        """Takes a number that 0 or -1 switches off. It gives 0 for those, and for a value that is no number."""
        if _as_number(self.rest.get(foreign_key)) in (0, -1):
            del self.rest[foreign_key]
        return self.number(foreign_key, 0)


def _as_number(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def _from_mlx_lm(config: _Translation) -> None:
    parameters = config.rest.pop("lora_parameters", None)
    if isinstance(parameters, dict):
        config.rest |= {f"lora_parameters.{key}": value for key, value in parameters.items()}
    config.rename(
        {
            "model": "model",
            "adapter_path": "output",
            "seed": "seed",
            "data": "data.train",
            "max_seq_length": "data.max_length",
            "lora_parameters.dropout": "lora.dropout",
            "lora_parameters.keys": "lora.targets",
            "resume_adapter_file": "lora.init",
        }
    )
    config.choose("fine_tune_type", "method", {"lora": "lora", "dora": "dora", "full": "full"})
    if config.rest.get("num_layers") == "-1":
        config.choose("num_layers", "lora.layers", {"-1": "all"})
    else:
        config.settings["lora.layers"] = config.number("num_layers", 16)
    rank = config.number("lora_parameters.rank", 8)
    config.settings["lora.rank"] = rank
    config.settings["lora.alpha"] = rank * config.number("lora_parameters.scale", 20)

    # mlx-lm counts micro-batches where macft counts optimizer steps.
    accumulation = config.number("grad_accumulation_steps", 1)
    config.settings["train.batch_size"] = accumulation * config.number("batch_size", 4)
    config.settings["train.steps"] = math.ceil(config.number("iters", 1000) / accumulation)
    for foreign_key, key in (("steps_per_eval", "train.eval_every"), ("save_every", "train.save_every")):
        if foreign_key in config.rest:
            config.settings[key] = math.ceil(config.number(foreign_key, 1) / accumulation)
    config.settings["train.learning_rate"] = config.number("learning_rate", 1e-5)
    config.remarks.append(
        "lora.alpha is mlx-lm's scale times the rank. Its learning rates do not carry over well: "
        "to start from macft's defaults, leave out both lora.alpha and train.learning_rate."
    )
    if not config.flag("mask_prompt"):
        config.remarks.append("macft's loss covers only the answers, as with mask_prompt.")


def _from_axolotl(config: _Translation) -> None:
    config.rename(
        {
            "base_model": "model",
            "sequence_len": "data.max_length",
            "lora_r": "lora.rank",
            "lora_target_modules": "lora.targets",
            "lora_model_dir": "lora.init",
            "num_epochs": "train.epochs",
            "rl_beta": "train.beta",
            "hub_model_id": "push",
            "wandb_project": "wandb",
            "mlflow_experiment_name": "mlflow",
            **_TRAINER_KEYS,
        }
    )
    for foreign_key, key in (("datasets", "data.train"), ("test_datasets", "data.valid")):
        entries = config.rest.get(foreign_key)
        if isinstance(entries, list) and all(isinstance(entry, dict) and "path" in entry for entry in entries):
            config.settings[key] = [entry["path"] for entry in entries]
            del config.rest[foreign_key]
            for entry in entries:
                options = [name for name in entry if name not in _UNNEEDED_DATASET_KEYS]
                config.rest |= {f"{foreign_key}.{name}": entry[name] for name in options}
    _validation_size(config, "val_set_size")
    _step_counts(config)
    patience = config.amount("early_stopping_patience")
    if patience:
        config.settings["train.patience"] = patience
    config.choose("rl", "task", _AXOLOTL_TASKS)
    config.choose("lr_scheduler", "train.schedule", _SCHEDULES)
    if config.flag("lora_target_linear"):
        config.settings["lora.targets"] = "all"

    if "adapter" not in config.rest:
        config.settings["method"] = "full"
    config.choose("adapter", "method", {"lora": "lora", "qlora": "lora"})
    if config.flag("peft_use_dora"):
        config.settings["method"] = "dora"
    config.settings["quantize"] = "none"
    for bits in (8, 4):
        if config.flag(f"load_in_{bits}bit"):
            config.settings["quantize"] = bits
    _batch_size(config, "micro_batch_size", default=1)


def _from_llama_factory(config: _Translation) -> None:
    config.settings["quantize"] = "none"
    config.rename(
        {
            "model_name_or_path": "model",
            "quantization_bit": "quantize",
            "dataset": "data.train",
            "eval_dataset": "data.valid",
            "cutoff_len": "data.max_length",
            "lora_target": "lora.targets",
            "adapter_name_or_path": "lora.init",
            "num_train_epochs": "train.epochs",
            "pref_beta": "train.beta",
            **_TRAINER_KEYS,
        }
    )
    _validation_size(config, "val_size")
    _step_counts(config)
    config.choose("stage", "task", {"pt": "sft", "sft": "sft", "dpo": "dpo", "kto": "kto"})
    config.choose("pref_loss", "task", {"sigmoid": config.settings.get("task", "dpo"), "orpo": "orpo"})
    config.choose("lr_scheduler_type", "train.schedule", _SCHEDULES)
    config.choose("finetuning_type", "method", {"lora": "lora", "full": "full"})
    if config.flag("use_dora"):
        config.settings["method"] = "dora"
    if config.settings.get("method") != "full":
        rank = config.number("lora_rank", 8)
        config.settings["lora.rank"] = rank
        config.settings.setdefault("lora.alpha", 2 * rank)
    _batch_size(config, "per_device_train_batch_size", default=8)
    config.remarks.append("macft does not read dataset_info.json. In data.train, name each data set's file or Hub id.")


def _validation_size(config: _Translation, foreign_key: str) -> None:
    """Translates what is a fraction of the rows if below 1, and otherwise a number of rows."""
    if _as_number(config.rest.get(foreign_key)) == 0:
        config.settings.setdefault("data.valid", "none")
    size = config.amount(foreign_key)
    if not size or "data.valid" in config.settings:
        return
    if size < 1:
        config.settings["data.valid"] = size
        return
    config.remarks.append(
        f"{foreign_key} is a number of rows, and data.valid takes a fraction: set it to {int(size)} divided by the "
        "number of your rows. Without it, macft chooses how many to hold out."
    )


def _step_counts(config: _Translation) -> None:
    """Translates Trainer's length of the run, its warm-up, and the intervals of its evaluations and checkpoints."""
    steps = config.amount("max_steps")
    if steps:
        config.settings["train.steps"] = steps
    _warmup(config, steps)
    for foreign_key, (key, strategy_keys) in _TRAINER_INTERVALS.items():
        if any(config.rest.get(name, "steps") != "steps" for name in strategy_keys):
            continue  # Trainer ignores the interval.
        for name in strategy_keys:
            config.rest.pop(name, None)
        interval = config.amount(foreign_key)
        if interval >= 1:
            config.settings[key] = math.ceil(interval)
        elif interval and steps:
            config.settings[key] = math.ceil(steps * interval)
        elif interval:
            config.remarks.append(
                f"{foreign_key} is a fraction of the run, and {key} takes a number of steps: set it to "
                f"{interval:g} times the steps that `macft plan` shows."
            )


def _warmup(config: _Translation, steps: float) -> None:
    """Trainer follows `warmup_steps`, unless that is 0. macft would read a ratio of 1 as one step."""
    if 0 in (_as_number(config.rest.get(name)) for name in ("warmup_steps", "warmup_ratio")):
        config.settings["train.warmup"] = 0
    ratio = config.amount("warmup_ratio")
    warmup_steps = config.amount("warmup_steps")
    if warmup_steps:
        config.settings["train.warmup"] = warmup_steps
    elif ratio >= 1:
        config.settings["train.warmup"] = steps or _NEARLY_ALL
    elif ratio:
        config.settings["train.warmup"] = ratio


def _batch_size(config: _Translation, key: str, default: int) -> None:
    accumulation = config.number("gradient_accumulation_steps", 1)
    config.settings["train.batch_size"] = accumulation * config.number(key, default)
    config.remarks.append("train.batch_size is the whole step. If you trained on several devices, multiply it by them.")


class _Trainer(NamedTuple):
    name: str
    telltale_keys: set[str]
    translate: Callable[[_Translation], None]


_TRAINERS = (
    _Trainer("Axolotl", {"base_model", "datasets", "micro_batch_size", "sequence_len", "lora_r"}, _from_axolotl),
    _Trainer(
        "LLaMA-Factory",
        {"model_name_or_path", "stage", "finetuning_type", "cutoff_len", "lora_target"},
        _from_llama_factory,
    ),
    _Trainer(
        "mlx-lm",
        {"lora_parameters", "fine_tune_type", "iters", "num_layers", "adapter_path", "steps_per_eval", "train", "data"},
        _from_mlx_lm,
    ),
)


def explain_foreign_config(name: str, config: Mapping[str, object]) -> str | None:
    """Returns the error for a file that is another trainer's config, or None if it is not.

    `config` has its values as text. One stray key is taken for a slip in a recipe, so two must point to the trainer.
    """
    # mlx-lm's `train` and `data` are single values, where a recipe has sections of those names.
    foreign_keys = {key for key, value in config.items() if not (key in SECTIONS and isinstance(value, dict))}
    trainer = max(_TRAINERS, key=lambda trainer: len(trainer.telltale_keys & foreign_keys))
    if len(trainer.telltale_keys & foreign_keys) < 2:
        return None

    translation = _Translation(config)
    trainer.translate(translation)
    settings = {key: _shown(translation.settings[key]) for key in KEYS if key in translation.settings}
    recipe = yaml.dump(nested(settings), Dumper=_PlainDumper, sort_keys=False, allow_unicode=True)
    lines = [f"{name} is a config of {trainer.name}. As a macft recipe, it is:", "", textwrap.indent(recipe, "  ")]
    lines += translation.remarks
    unneeded = [key for key in translation.rest if key in _UNNEEDED_KEYS]
    untranslated = [key for key in translation.rest if key not in _UNNEEDED_KEYS]
    for opening, keys in (("macft needs no", unneeded), ("These are not translated:", untranslated)):
        if keys:
            lines.append(f"{opening} {listing(keys, _MAX_KEYS_LISTED)}.")
    return "\n".join(lines)


class _PlainDumper(yaml.SafeDumper):
    """Writes a number that is held as text without quotes. A recipe's reader takes every value as text anyway."""

    yaml_implicit_resolvers: ClassVar[dict] = {}  # type: ignore[misc]


def _shown(value: object) -> object:
    """Returns a value as text of a bounded length, or as a list of those."""
    if isinstance(value, list):
        if len(value) == 1:
            return _shown(value[0])
        return [_shown(item) for item in value[:_MAX_KEYS_LISTED]]
    if isinstance(value, float):
        return f"{value:.10g}"
    return str(value)[:_MAX_VALUE_LENGTH]
