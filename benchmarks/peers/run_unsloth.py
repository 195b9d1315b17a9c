"""Unsloth, on CUDA. It must be imported before the libraries that it patches."""

import unsloth  # isort: skip

import torch

from benchmarks.peers import hf_training
from benchmarks.peers.clock import Clock


def main() -> None:
    clock = Clock()
    recipe, labels = clock.recipe, clock.job["label_count"]
    checkpointing = "unsloth" if clock.is_lean else False
    model, tokenizer = unsloth.FastLanguageModel.from_pretrained(
        clock.job["model"],
        max_seq_length=max(len(row["tokens"]) for step in clock.job["steps"] for row in step["rows"]),
        dtype=getattr(torch, recipe["machine.dtype"]),
        load_in_4bit=recipe["quantize"] != "none",
        use_gradient_checkpointing=checkpointing,
        **{"num_labels": labels} if labels else {},
    )
    model = unsloth.FastLanguageModel.get_peft_model(
        model,
        r=recipe["lora.rank"],
        lora_alpha=recipe["lora.alpha"],
        lora_dropout=0,
        target_modules=hf_training.TARGETS,
        use_gradient_checkpointing=checkpointing,
        **{"task_type": "SEQ_CLS"} if labels else {},
    )
    hf_training.train(clock, model, tokenizer)


if __name__ == "__main__":
    main()
