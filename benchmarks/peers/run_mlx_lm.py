"""Trains a job with mlx-lm as it is shipped: its model, LoRA layers, padding, loss and compiled step."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import AdamW
from mlx_lm.tuner import trainer
from mlx_lm.tuner.callbacks import TrainingCallback
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model

from benchmarks.peers.clock import Clock
from benchmarks.peers.job import Job, Row

# mlx-lm pads a batch to one more than a multiple of 32. A length limit this far above the longest row cuts nothing.
_MAX_PADDING = 33


def main() -> None:
    clock = Clock()
    recipe = clock.recipe
    mx.set_default_device(getattr(mx, recipe["machine.device"]))
    model = _load_model(clock.job)
    micro_batch_size = recipe["train.batch_size"]
    if clock.is_lean:
        micro_batch_size = 1
    micro_batches = _split_steps(clock.job, micro_batch_size)

    def iterate_batches(**_: object) -> Iterator[tuple[mx.array, mx.array]]:
        """Yields tokens, (rows, length), and each row's first and last position with a loss, (rows, 2)."""
        for rows in micro_batches:
            dataset = [(row["tokens"], row["trained"].index(True)) for row in rows]
            max_length = max(len(row["tokens"]) for row in rows) + _MAX_PADDING
            tokens, spans = next(trainer.iterate_batches(dataset, len(rows), max_length))
            yield tokens, spans - mx.array([0, 1])  # Left alone, it would also train on one padding token.

    class Timing(TrainingCallback):
        def on_train_loss_report(self, info: dict[str, float]) -> None:
            clock.step_ended()
            clock.losses.append(info["train_loss"])

    accumulation_steps = recipe["train.batch_size"] // micro_batch_size
    with tempfile.TemporaryDirectory() as folder:
        settings = trainer.TrainingArgs(
            batch_size=micro_batch_size,
            iters=len(micro_batches),
            steps_per_report=accumulation_steps,
            grad_accumulation_steps=accumulation_steps,
            grad_checkpoint=clock.is_lean,
            steps_per_save=len(micro_batches) + 1,
            adapter_file=str(Path(folder) / "adapters.safetensors"),
        )
        optimizer = AdamW(recipe["train.learning_rate"], weight_decay=0.0, bias_correction=True)
        timing = Timing()
        mx.reset_peak_memory()
        trainer.train(model, optimizer, None, args=settings, iterate_batches=iterate_batches, training_callback=timing)
    clock.report(mx.get_peak_memory())


def _split_steps(job: Job, micro_batch_size: int) -> list[list[Row]]:
    """Returns the micro-batches of all steps, in order."""
    micro_batches = []
    for step in job["steps"]:
        rows = step["rows"]
        for start in range(0, len(rows), micro_batch_size):
            micro_batches.append(rows[start : start + micro_batch_size])
    return micro_batches


def _load_model(job: Job) -> nn.Module:
    """Loads the frozen base, with LoRA layers that hold the job's initial adapter."""
    recipe = job["recipe"]
    model, _ = load_model(Path(job["model"]), lazy=True, model_config=job["mlx_rope"])
    model.set_dtype(getattr(mx, recipe["machine.dtype"]))
    if recipe["quantize"] != "none":
        nn.quantize(model, bits=recipe["quantize"], class_predicate=_is_linear_in_block)
    model.freeze()

    rank = recipe["lora.rank"]
    names_within_block = {re.sub(r".*?\.\d+\.", "", name, count=1) for name in job["mlx_names"].values()}
    lora = {"rank": rank, "scale": recipe["lora.alpha"] / rank, "dropout": 0.0, "keys": names_within_block}
    linear_to_lora_layers(model, len(model.layers), lora)
    model.load_weights(_adapter_weights(job), strict=False)
    mx.eval(model.parameters())
    return model


def _is_linear_in_block(path: str, module: nn.Module) -> bool:
    return "layers" in path and isinstance(module, nn.Linear)


def _adapter_weights(job: Job) -> list[tuple[str, mx.array]]:
    """Returns the initial adapter's matrices under mlx-lm's names. It holds them transposed."""
    peft_tensors = mx.load(str(Path(job["adapter"]) / "adapter_model.safetensors"))
    weights = []
    for module, mlx_name in job["mlx_names"].items():
        for part in ("lora_A", "lora_B"):
            matrix = peft_tensors[f"base_model.model.{module}.{part}.weight"]
            weights.append((f"{mlx_name}.{part.lower()}", mx.contiguous(matrix.T)))
    return weights


if __name__ == "__main__":
    main()
