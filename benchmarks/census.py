"""Trains a tiny model of every causal type that transformers and mlx-lm both have, beside transformers and PEFT.

python -m benchmarks.census [TYPE ...]

Prints a row for each type, and exits with 1 if any trains to other losses than transformers does.
"""

import argparse
import pkgutil
import sys
import tempfile
from collections import Counter
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import mlx_lm.models
import numpy as np
import peft
import torch
import transformers
from mlx_lm.utils import MODEL_REMAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.tiny_models import VOCABULARY, language_model_loader, random_model, tiny_config
from macft.adapters.adapter import B, new_adapter
from macft.adapters.metadata import AdapterMetadata
from macft.adapters.source import Source
from macft.adapters.writing import write_adapter
from macft.backends.choice import choose_device, load_model_runner
from macft.backends.load_spec import LoadSpec
from macft.backends.optimizer import OptimizerStep
from macft.backends.runtime_config import RuntimeConfig
from macft.data.batching.batches import Batcher
from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.errors import MacftError, first_line
from macft.models.base import open_model
from macft.models.embeddings import Embeddings
from macft.notices import quiet
from macft.recipe import Lora, Machine
from macft.tasks.sft import Supervised

BACKENDS = ("torch", "mlx")
_STEPS, _RATE, _TOLERANCE = 3, 1e-3, 1e-5
# Adam moves a weight by the sign of its gradient, even of one that is zero but for rounding. Scaled down, such a
# gradient is lost beside Adam's epsilon.
_GRADIENT_FACTOR = 1e-4


def common_types() -> list[str]:
    in_mlx_lm = {module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__)}
    return [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if MODEL_REMAPPING.get(name, name) in in_mlx_lm]


def try_type(model_type: str, folder: Path, **changes: object) -> dict[str, str]:
    """For each backend: `right`, `WRONG` with the losses, or `refused` with the cause."""
    if model_type == "gemma3n" and not find_spec("timm"):  # transformers needs it to build the vision part.
        model_type = "gemma3n_text"
    config = tiny_config(model_type, **changes)
    random_model(config, language_model_loader(config)).save_pretrained(folder / "base")
    try:
        source = _source(folder)
    except MacftError as error:
        return dict.fromkeys(BACKENDS, f"refused: {_cause(error, folder)}")
    outcomes, expected = {}, None
    for backend in BACKENDS:
        try:
            found = _macft_losses(source, backend)
        except MacftError as error:
            outcomes[backend] = f"refused: {_cause(error, folder)}"
            continue
        expected = expected or _stock_losses(folder, source)
        is_right = np.allclose(found, expected, rtol=_TOLERANCE, atol=0)
        outcomes[backend] = "right" if is_right else f"WRONG: {np.round(found, 4)}, not {np.round(expected, 4)}"
    return outcomes


def _source(folder: Path) -> Source:
    model, random = open_model(str(folder / "base")), np.random.default_rng(1)
    adapter = new_adapter(model.spec, Lora(rank=4, alpha=8), 0)
    moved = {n: random.normal(0, 0.05, t.shape).astype(np.float32) for n, t in adapter.tensors.items() if n.endswith(B)}
    return Source(model, replace(adapter, tensors=adapter.tensors | moved), AdapterMetadata())


def _examples() -> Examples:
    """Rows behind a common prefix, some longer than any window."""
    builder, random = ExampleBuilder(), np.random.default_rng(0)
    for row, length in enumerate((31, 9, 40)):
        tokens = [5, 6, 7, 8, *random.integers(3, VOCABULARY, length - 4).tolist()]
        builder.add(row, Tokens(tokens, bytearray([0] + [1] * (length - 1))))
    return builder.build()


def _macft_losses(source: Source, name: str) -> list[float]:
    weights, examples, losses = source.model.weights(), _examples(), []
    device = choose_device(Machine.model_validate({"backend": name, "device": "cpu", "dtype": "float32"}))
    batcher, rows = Batcher(weights.spec, 1), range(len(examples))
    arranged = batcher.arrange(examples, rows)
    batch = batcher.fill(
        arranged, Embeddings(weights), Supervised().objective(examples, rows, rows, len(arranged.loss_positions))
    )
    with (
        quiet(True),
        closing(load_model_runner(LoadSpec(weights, source.adapter, device, has_lm_head=True))) as backend,
    ):
        backend.configure(RuntimeConfig(recompute=1))
        for step in range(_STEPS):
            backend.forward_backward(batch, 1.0)
            losses.append(float(backend.loss_totals()["loss"]))
            backend.optimizer_step(OptimizerStep(_RATE, 0.0, _GRADIENT_FACTOR, step + 1))
    return losses


def _stock_losses(folder: Path, source: Source) -> list[float]:
    (folder / "adapter").mkdir()
    write_adapter(folder / "adapter", source)
    loader = language_model_loader(source.model.spec.full_config)
    base = loader.from_pretrained(folder / "base", attn_implementation="eager", experts_implementation="eager")
    model = peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True).eval()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], _RATE, weight_decay=0)
    examples, losses = _examples(), []
    rows = [torch.tensor(examples.sequences(index)[0]).long() for index in range(len(examples))]
    for _ in range(_STEPS):
        logits = torch.cat([model(input_ids=row[None], use_cache=False).logits[0, :-1] for row in rows])
        loss = torch.nn.functional.cross_entropy(logits, torch.cat([row[1:] for row in rows]))
        optimizer.zero_grad()
        (_GRADIENT_FACTOR * loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def _cause(error: MacftError, folder: Path) -> str:
    text = first_line(error).replace(str(folder / "base"), "the checkpoint").removesuffix(".")
    return text.split(": ", 1)[-1] if text.startswith(("This ", "The model family")) else text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts: Counter[str] = Counter()
    print("| Type | torch | MLX |\n| --- | --- | --- |")
    for model_type in parser.parse_args().types or common_types():
        with tempfile.TemporaryDirectory() as folder:
            outcomes = try_type(model_type, Path(folder))
        print(f"| {model_type} | {' | '.join(outcomes.values())} |", flush=True)
        kinds = {outcome.partition(":")[0] for outcome in outcomes.values()}
        counts["wrong" if "WRONG" in kinds else {1: min(kinds), 2: "right on one"}[len(kinds)]] += 1
    print(f"\n{counts.total()} types: {', '.join(f'{count} {kind}' for kind, count in counts.most_common())}.")
    sys.exit(bool(counts["wrong"]))


if __name__ == "__main__":
    main()
