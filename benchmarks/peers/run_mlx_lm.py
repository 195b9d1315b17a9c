"""Stock mlx-lm: its model, LoRA layers, padding, loss and compiled step."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import AdamW
from mlx_lm.tuner import trainer
from mlx_lm.tuner.callbacks import TrainingCallback
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model

from benchmarks.peers.clock import Clock


def main() -> None:
    clock = Clock()
    recipe = clock.recipe
    mx.set_default_device(getattr(mx, recipe["machine.device"]))
    model = _load(clock)
    size = 1 if clock.is_lean else recipe["train.batch_size"]
    groups = [
        step["rows"][start : start + size] for step in clock.job["steps"] for start in range(0, len(step["rows"]), size)
    ]

    def batches(**_: Any) -> Iterator[tuple[mx.array, mx.array]]:
        for rows in groups:
            listed = [(row["tokens"], row["trained"].index(True)) for row in rows]
            tokens, spans = next(
                trainer.iterate_batches(listed, len(rows), max(len(row["tokens"]) for row in rows) + 33)
            )
            yield tokens, spans - mx.array([0, 1])  # Left alone, it would also train on one padding token.

    class Timing(TrainingCallback):
        def on_train_loss_report(self, info: dict[str, Any]) -> None:
            clock.step_ended()
            clock.losses.append(info["train_loss"])

    per_step = recipe["train.batch_size"] // size
    with tempfile.TemporaryDirectory() as folder:
        settings = trainer.TrainingArgs(
            batch_size=size,
            iters=len(groups),
            steps_per_report=per_step,
            grad_accumulation_steps=per_step,
            grad_checkpoint=clock.is_lean,
            steps_per_save=len(groups) + 1,
            adapter_file=str(Path(folder) / "adapters.safetensors"),
        )
        optimizer = AdamW(recipe["train.learning_rate"], weight_decay=0.0, bias_correction=True)
        mx.reset_peak_memory()
        trainer.train(model, optimizer, None, args=settings, iterate_batches=batches, training_callback=Timing())
    clock.report(mx.get_peak_memory())


def _load(clock: Clock) -> nn.Module:
    recipe = clock.recipe
    model, _ = load_model(Path(clock.job["model"]), lazy=True, model_config=clock.job["mlx_rope"])
    model.set_dtype(getattr(mx, recipe["machine.dtype"]))
    if recipe["quantize"] != "none":
        nn.quantize(
            model,
            bits=recipe["quantize"],
            class_predicate=lambda path, layer: "layers" in path and isinstance(layer, nn.Linear),
        )
    model.freeze()
    rank = recipe["lora.rank"]
    modules = clock.job["mlx_names"]
    keys = {re.sub(r".*?\.\d+\.", "", name, count=1) for name in modules.values()}
    settings = {"rank": rank, "scale": recipe["lora.alpha"] / rank, "dropout": 0.0, "keys": keys}
    linear_to_lora_layers(model, len(model.layers), settings)
    first = mx.load(str(Path(clock.job["adapter"]) / "adapter_model.safetensors"))
    weights = [
        (f"{name}.lora_{part.lower()}", mx.contiguous(first[f"base_model.model.{module}.lora_{part}.weight"].T))
        for module, name in modules.items()
        for part in "AB"
    ]
    model.load_weights(weights, strict=False)
    mx.eval(model.parameters())
    return model


if __name__ == "__main__":
    main()
