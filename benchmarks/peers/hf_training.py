"""Training a PEFT model with TRL's trainers, or for a classifier with transformers' own."""

import tempfile
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from benchmarks.peers.clock import Clock

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def train(clock: Clock, model: Any, tokenizer: Any, **own_settings: Any) -> None:
    recipe, on_cuda = clock.recipe, clock.recipe["machine.device"].startswith("cuda")
    peft.set_peft_model_state_dict(model, peft.load_peft_weights(clock.job["adapter"], device="cpu"))
    size = 1 if clock.is_lean else recipe["train.batch_size"]

    class Timing(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            if on_cuda:  # Loading is not held against it.
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                clock.step_ended()
                clock.losses.append(float(logs["loss"]))

    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": recipe["train.batch_size"] // size,
            "max_steps": len(clock.job["steps"]),
            "learning_rate": recipe["train.learning_rate"],
            "lr_scheduler_type": "constant",
            "max_grad_norm": 0.0,
            "weight_decay": 0.0,
            "optim": "adamw_8bit" if on_cuda and clock.is_lean else "adamw_torch_fused",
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
        trainer = _trainer(clock, model, tokenizer, settings, own_settings)
        trainer.add_callback(Timing())
        trainer.train()
    clock.report(torch.cuda.max_memory_reserved() if on_cuda else None)


def _trainer(clock: Clock, model: Any, tokenizer: Any, settings: dict[str, Any], own_settings: dict[str, Any]) -> Any:
    rows = [row for step in clock.job["steps"] for row in step["rows"]]
    if clock.job["label_count"]:
        data = datasets.Dataset.from_list([{"input_ids": row["tokens"], "labels": row["label"]} for row in rows])
        model.config.pad_token_id, tokenizer.padding_side = tokenizer.pad_token_id, "right"
        return transformers.Trainer(
            model, transformers.TrainingArguments(**settings), train_dataset=data, processing_class=tokenizer
        )
    if clock.job["task"] == "dpo":
        # With the reference scored beforehand, as macft does, a step is at its fastest.
        config = trl.DPOConfig(**settings, max_length=None, precompute_ref_log_probs=True)
        return _TokenizedDPOTrainer(model, args=config, train_dataset=_pairs(rows), processing_class=tokenizer)
    labelled = [
        {
            "input_ids": row["tokens"],
            "labels": [token if wanted else -100 for token, wanted in zip(row["tokens"], row["trained"])],
        }
        for row in rows
    ]
    config = trl.SFTConfig(**settings | own_settings, max_length=None, shuffle_dataset=False)
    return trl.SFTTrainer(
        model, args=config, train_dataset=datasets.Dataset.from_list(labelled), processing_class=tokenizer
    )


def _pairs(rows: list[dict[str, Any]]) -> datasets.Dataset:
    pairs = []
    for chosen, rejected in zip(rows[::2], rows[1::2]):
        start = chosen["trained"].index(True)
        pairs.append(
            {
                "prompt_ids": chosen["tokens"][:start],
                "chosen_ids": chosen["tokens"][start:],
                "rejected_ids": rejected["tokens"][start:],
            }
        )
    return datasets.Dataset.from_list(pairs)


class _TokenizedDPOTrainer(trl.DPOTrainer):
    def _prepare_dataset(self, dataset: datasets.Dataset, *_: Any) -> datasets.Dataset:
        return dataset
