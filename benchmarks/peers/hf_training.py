"""Trains a PEFT model with TRL's trainers, or a classifier with transformers' `Trainer`."""

import tempfile
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from benchmarks.peers.clock import Clock
from benchmarks.peers.job import Job, Row

TARGET_MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_IGNORE_INDEX = -100  # The label of a token that has no loss.


def train(
    clock: Clock, model: torch.nn.Module, tokenizer: "transformers.PreTrainedTokenizerBase", **sft_settings: object
) -> None:
    """Trains the job from its initial adapter, and writes the result. Only `SFTConfig` gets `sft_settings`."""
    on_cuda = clock.recipe["machine.device"].startswith("cuda")
    peft.set_peft_model_state_dict(model, peft.load_peft_weights(clock.job["adapter"], device="cpu"))

    class Timing(transformers.TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            if on_cuda:  # The memory that loading took is not held against the trainer.
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()

        def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
            if "loss" in logs:
                clock.step_ended()
                clock.losses.append(float(logs["loss"]))

    with tempfile.TemporaryDirectory() as folder:
        settings = _training_arguments(clock, folder, on_cuda)
        trainer = _new_trainer(clock.job, model, tokenizer, settings, sft_settings)
        trainer.add_callback(Timing())
        trainer.train()

    peak_bytes = None
    if on_cuda:
        peak_bytes = torch.cuda.max_memory_reserved()
    clock.report(peak_bytes)


def _training_arguments(clock: Clock, output_dir: str, on_cuda: bool) -> dict[str, object]:
    """Returns the arguments that all three trainers take."""
    recipe = clock.recipe
    micro_batch_size = recipe["train.batch_size"]
    optimizer = "adamw_torch_fused"
    if clock.is_lean:
        micro_batch_size = 1
        if on_cuda:
            optimizer = "adamw_8bit"
    return {
        "output_dir": output_dir,
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": recipe["train.batch_size"] // micro_batch_size,
        "max_steps": len(clock.job["steps"]),
        "learning_rate": recipe["train.learning_rate"],
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "weight_decay": 0.0,
        "optim": optimizer,
        "bf16": recipe["machine.dtype"] == "bfloat16",
        "fp16": recipe["machine.dtype"] == "float16",
        "use_cpu": recipe["machine.device"] == "cpu",
        "gradient_checkpointing": clock.is_lean,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _new_trainer(
    job: Job,
    model: "transformers.PreTrainedModel",
    tokenizer: "transformers.PreTrainedTokenizerBase",
    settings: dict[str, Any],
    sft_settings: dict[str, Any],
) -> transformers.Trainer:
    """Builds the trainer for the job's task, with the job's rows in their order."""
    rows = [row for step in job["steps"] for row in step["rows"]]
    if job["label_count"]:
        dataset = _classification_dataset(rows)
        model.config.pad_token_id = tokenizer.pad_token_id
        tokenizer.padding_side = "right"
        arguments = transformers.TrainingArguments(**settings)
        return transformers.Trainer(model, arguments, train_dataset=dataset, processing_class=tokenizer)
    if job["task"] == "dpo":
        # With the reference scored beforehand, as macft does, a step is at its fastest.
        dpo_config = trl.DPOConfig(**settings, max_length=None, precompute_ref_log_probs=True)
        dataset = _preference_dataset(rows)
        return _TokenizedDPOTrainer(model, args=dpo_config, train_dataset=dataset, processing_class=tokenizer)
    sft_config = trl.SFTConfig(**settings, **sft_settings, max_length=None, shuffle_dataset=False)
    return trl.SFTTrainer(model, args=sft_config, train_dataset=_sft_dataset(rows), processing_class=tokenizer)


def _classification_dataset(rows: list[Row]) -> datasets.Dataset:
    examples = [{"input_ids": row["tokens"], "labels": row["label"]} for row in rows]
    return datasets.Dataset.from_list(examples)


def _sft_dataset(rows: list[Row]) -> datasets.Dataset:
    if "image" in rows[0]:
        dataset = datasets.Dataset.from_list(rows).select_columns(["image", "prompt", "completion"])
        return dataset.cast_column("image", datasets.Image())
    examples = []
    for row in rows:
        labels = [token if has_loss else _IGNORE_INDEX for token, has_loss in zip(row["tokens"], row["trained"])]
        examples.append({"input_ids": row["tokens"], "labels": labels})
    return datasets.Dataset.from_list(examples)


def _preference_dataset(rows: list[Row]) -> datasets.Dataset:
    pairs = []
    for chosen, rejected in zip(rows[::2], rows[1::2]):
        prompt_length = chosen["trained"].index(True)
        pair = {
            "prompt_ids": chosen["tokens"][:prompt_length],
            "chosen_ids": chosen["tokens"][prompt_length:],
            "rejected_ids": rejected["tokens"][prompt_length:],
        }
        pairs.append(pair)
    return datasets.Dataset.from_list(pairs)


class _TokenizedDPOTrainer(trl.DPOTrainer):
    """Takes pairs that are already tokenized."""

    def _prepare_dataset(self, dataset: datasets.Dataset, *_: object) -> datasets.Dataset:
        return dataset
