"""Trains a job that has images with TRL and PEFT. The vision tower is frozen."""

import peft
import torch
import transformers

from benchmarks.peers import hf_training
from benchmarks.peers.clock import Clock


def main() -> None:
    clock = Clock()
    job = clock.job
    recipe = clock.recipe
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        job["model"],
        dtype=getattr(torch, recipe["machine.dtype"]),
        device_map=recipe["machine.device"],
        attn_implementation="sdpa",
    )
    model.config.use_cache = False
    lora = peft.LoraConfig(
        r=recipe["lora.rank"],
        lora_alpha=recipe["lora.alpha"],
        target_modules=list(job["mlx_names"]),
        task_type="CAUSAL_LM",
    )
    processor = transformers.AutoProcessor.from_pretrained(job["model"])
    processor.image_processor.size = {"longest_edge": recipe["data.image_size"]}
    processor.image_processor.do_image_splitting = False
    hf_training.train(clock, peft.get_peft_model(model, lora), processor, completion_only_loss=True)


if __name__ == "__main__":
    main()
