"""Trains a job with Unsloth, on CUDA. Unsloth must be imported before the libraries that it patches."""

import unsloth  # isort: skip

import torch

from benchmarks.peers import hf_training
from benchmarks.peers.clock import Clock


def main() -> None:
    clock = Clock()
    job = clock.job
    recipe = clock.recipe
    checkpointing: str | bool = False
    if clock.is_lean:
        checkpointing = "unsloth"
    model_options = {}
    lora_options = {}
    if job["label_count"]:
        model_options["num_labels"] = job["label_count"]
        lora_options["task_type"] = "SEQ_CLS"

    longest_row = max(len(row["tokens"]) for step in job["steps"] for row in step["rows"])
    model, tokenizer = unsloth.FastLanguageModel.from_pretrained(
        job["model"],
        max_seq_length=longest_row,
        dtype=getattr(torch, recipe["machine.dtype"]),
        load_in_4bit=recipe["quantize"] != "none",
        use_gradient_checkpointing=checkpointing,
        **model_options,
    )
    model = unsloth.FastLanguageModel.get_peft_model(
        model,
        r=recipe["lora.rank"],
        lora_alpha=recipe["lora.alpha"],
        lora_dropout=0,
        target_modules=hf_training.TARGET_MODULES,
        use_gradient_checkpointing=checkpointing,
        **lora_options,
    )
    hf_training.train(clock, model, tokenizer)


if __name__ == "__main__":
    main()
