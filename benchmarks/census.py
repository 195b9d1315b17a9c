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

from benchmarks.markdown import table_header, table_row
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
_STEPS = 3
_LEARNING_RATE = 1e-3
_RELATIVE_TOLERANCE = 1e-5
# Adam moves a weight by the sign of its gradient, even of one that is zero but for rounding. Scaled down, such a
# gradient is lost beside Adam's epsilon.
_GRADIENT_FACTOR = 1e-4


def common_types() -> list[str]:
    """Returns the causal model types of transformers that mlx-lm has too."""
    in_mlx_lm = {module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__)}
    return [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if MODEL_REMAPPING.get(name, name) in in_mlx_lm]


def try_type(model_type: str, folder: Path, **changes: object) -> dict[str, str]:
    """Trains a tiny model. Each backend gets `right`, `WRONG` with the losses, or `refused` with the cause."""
    if model_type == "gemma3n" and not find_spec("timm"):  # transformers needs it to build the vision part.
        model_type = "gemma3n_text"
    config = tiny_config(model_type, **changes)
    model = random_model(config, language_model_loader(config))
    model.save_pretrained(folder / "base")
    try:
        source = _open_with_random_adapter(folder / "base")
    except MacftError as error:
        return dict.fromkeys(BACKENDS, _refusal(error, folder))

    outcomes = {}
    expected = None
    for backend in BACKENDS:
        try:
            losses = _macft_losses(source, backend)
        except MacftError as error:
            outcomes[backend] = _refusal(error, folder)
            continue
        if expected is None:
            expected = _reference_losses(folder, source)
        if np.allclose(losses, expected, rtol=_RELATIVE_TOLERANCE, atol=0):
            outcomes[backend] = "right"
        else:
            outcomes[backend] = f"WRONG: {np.round(losses, 4)}, not {np.round(expected, 4)}"
    return outcomes


def _open_with_random_adapter(model_folder: Path) -> Source:
    """Opens a model with a new adapter whose B matrices are random, so that it changes the very first loss."""
    model = open_model(str(model_folder))
    adapter = new_adapter(model.spec, Lora(rank=4, alpha=8), 0)
    rng = np.random.default_rng(1)
    tensors = dict(adapter.tensors)
    for name, tensor in adapter.tensors.items():
        if name.endswith(B):
            tensors[name] = rng.normal(0, 0.05, tensor.shape).astype(np.float32)
    return Source(model, replace(adapter, tensors=tensors), AdapterMetadata())


def _examples() -> Examples:
    """Returns rows that share a prefix. Some are longer than any sliding window."""
    builder = ExampleBuilder()
    rng = np.random.default_rng(0)
    prefix = [5, 6, 7, 8]
    for row, length in enumerate((31, 9, 40)):
        suffix = rng.integers(3, VOCABULARY, length - len(prefix)).tolist()
        loss_mask = bytearray([0] + [1] * (length - 1))
        builder.add(row, Tokens(prefix + suffix, loss_mask))
    return builder.build()


def _macft_losses(source: Source, backend: str) -> list[float]:
    """Returns each step's loss in macft, with all examples in one micro-batch."""
    weights = source.model.weights()
    examples = _examples()
    indices = range(len(examples))
    device = choose_device(Machine.model_validate({"backend": backend, "device": "cpu", "dtype": "float32"}))
    batcher = Batcher(weights.spec, shift=1)
    arrangement = batcher.arrange(examples, indices)
    objective = Supervised().objective(examples, indices, indices, len(arrangement.loss_positions))
    batch = batcher.fill(arrangement, Embeddings(weights), objective)
    load_spec = LoadSpec(weights, source.adapter, device, has_lm_head=True)

    losses = []
    with quiet(True), closing(load_model_runner(load_spec)) as model_runner:
        model_runner.configure(RuntimeConfig(recompute=1))
        for number in range(1, _STEPS + 1):
            model_runner.forward_backward(batch, 1.0)
            losses.append(float(model_runner.loss_totals()["loss"]))
            update = OptimizerStep(_LEARNING_RATE, weight_decay=0.0, gradient_factor=_GRADIENT_FACTOR, number=number)
            model_runner.optimizer_step(update)
    return losses


def _reference_losses(folder: Path, source: Source) -> list[float]:
    """Returns each step's loss in transformers and PEFT, with a forward pass for each row."""
    (folder / "adapter").mkdir()
    write_adapter(folder / "adapter", source)
    loader = language_model_loader(source.model.spec.full_config)
    base = loader.from_pretrained(folder / "base", attn_implementation="eager", experts_implementation="eager")
    model = peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True).eval()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, _LEARNING_RATE, weight_decay=0)

    examples = _examples()
    rows = [torch.tensor(examples.sequences(index)[0]).long() for index in range(len(examples))]
    targets = torch.cat([row[1:] for row in rows])
    losses = []
    for _ in range(_STEPS):
        logits = [model(input_ids=row[None], use_cache=False).logits[0, :-1] for row in rows]
        loss = torch.nn.functional.cross_entropy(torch.cat(logits), targets)
        optimizer.zero_grad()
        (_GRADIENT_FACTOR * loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def _refusal(error: MacftError, folder: Path) -> str:
    """Returns the table's cell for an error. It leaves out the scratch folder, and an opening that names the type."""
    cause = first_line(error).replace(str(folder / "base"), "the checkpoint").removesuffix(".")
    if cause.startswith(("This ", "The model family")):
        cause = cause.split(": ", 1)[-1]
    return f"refused: {cause}"


def _verdict(outcomes: dict[str, str]) -> str:
    """Sums up a type's outcomes on both backends, for the closing line."""
    kinds = {outcome.partition(":")[0] for outcome in outcomes.values()}
    if "WRONG" in kinds:
        return "wrong"
    if len(kinds) > 1:
        return "right on one"
    return kinds.pop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    model_types = parser.parse_args().types or common_types()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    verdicts: Counter[str] = Counter()
    print(table_header("Type", "torch", "MLX"))
    for model_type in model_types:
        with tempfile.TemporaryDirectory() as folder:
            outcomes = try_type(model_type, Path(folder))
        print(table_row(model_type, *outcomes.values()), flush=True)
        verdicts[_verdict(outcomes)] += 1

    tally = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    print(f"\n{verdicts.total()} types: {tally}.")
    if verdicts["wrong"]:
        sys.exit(1)


if __name__ == "__main__":
    main()
