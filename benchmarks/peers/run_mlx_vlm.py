"""Trains a job that has images with mlx-vlm as it is shipped: its model, processor, LoRA layers, padding and loss."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import mlx.core as mx
import mlx.nn as nn
import mlx_vlm
import transformers
from mlx.optimizers import AdamW
from mlx_vlm.trainer import TrainingCallback, VLMTrainingArgs, get_peft_model
from mlx_vlm.trainer.vlm.cross_entropy.runtime import collate_vlm_batch, train_vlm
from mlx_vlm.utils import process_inputs_with_fallback
from PIL import Image

from benchmarks.peers.clock import Clock
from benchmarks.peers.job import ImageRow, Job

Arrays = dict[str, mx.array]


def main() -> None:
    clock = Clock()
    recipe = clock.recipe
    steps = clock.job["steps"]
    mx.set_default_device(getattr(mx, recipe["machine.device"]))
    model, processor = mlx_vlm.load(clock.job["model"], lazy=True)
    processor.image_processor.size = {"longest_edge": recipe["data.image_size"]}
    processor.image_processor.do_image_splitting = False
    _add_initial_adapter(model, clock.job)

    def iterate_batches(_dataset: object, max_seq_length: int, **_: object) -> Iterator[Arrays]:
        for step in steps:
            samples = [_sample(processor, cast(ImageRow, row)) for row in step["rows"]]
            yield collate_vlm_batch(samples, max_seq_length)

    class Timing(TrainingCallback):
        def on_train_loss_report(self, info: dict[str, float]) -> None:
            clock.step_ended()
            clock.losses.append(info["train_loss"])

    with tempfile.TemporaryDirectory() as folder:
        settings = VLMTrainingArgs(
            batch_size=recipe["train.batch_size"],
            iters=len(steps),
            steps_per_report=1,
            steps_per_save=len(steps) + 1,
            adapter_file=str(Path(folder) / "adapters.safetensors"),
            train_on_completions=True,
        )
        optimizer = AdamW(recipe["train.learning_rate"], weight_decay=0.0, bias_correction=True)
        timing = Timing()
        mx.reset_peak_memory()
        train_vlm(model, optimizer, steps, args=settings, iterate_batches=iterate_batches, training_callback=timing)
    clock.report(mx.get_peak_memory())


def _sample(processor: "transformers.ProcessorMixin", row: ImageRow) -> Arrays:
    """Returns a row's tokens, (1, length), its pixels, and the mask of its answer."""
    inputs = process_inputs_with_fallback(
        processor,
        prompts=[row["prompt"] + row["completion"]],
        images=[Image.open(row["image"]).convert("RGB")],
        audio=None,
        add_special_tokens=False,
    )
    sample = {name: mx.array(values) for name, values in inputs.items()}
    length = sample["input_ids"].shape[-1]
    answer_length = len(processor.tokenizer.encode(row["completion"], add_special_tokens=False))
    sample["completion_mask"] = mx.arange(length) >= length - answer_length
    return sample


def _add_initial_adapter(model: nn.Module, job: Job) -> None:
    """Freezes the model, and gives its text model LoRA layers that hold the job's initial adapter."""
    recipe = job["recipe"]
    model.set_dtype(getattr(mx, recipe["machine.dtype"]))
    names = {module: "language_model." + module[module.index("layers.") :] for module in job["mlx_names"]}
    get_peft_model(model, list(names.values()), rank=recipe["lora.rank"], alpha=recipe["lora.alpha"], dropout=0.0)

    peft_tensors = mx.load(str(Path(job["adapter"]) / "adapter_model.safetensors"))
    weights = []
    for module, name in names.items():
        for part in ("lora_A", "lora_B"):
            matrix = peft_tensors[f"base_model.model.{module}.{part}.weight"]
            weights.append((f"{name}.{part.lower()}", mx.contiguous(matrix.T)))
    model.load_weights(weights, strict=False)
    mx.eval(model.parameters())


if __name__ == "__main__":
    main()
