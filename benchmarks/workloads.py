"""The work that every trainer is given: the same tokens, in the same steps, from the same first adapter."""

import csv
import json
import math
from pathlib import Path
from typing import Any

from macft.adapters.metadata import AdapterMetadata
from macft.adapters.source import Source
from macft.adapters.writing import write_adapter
from macft.data.batching.batches import Batcher
from macft.models.base import open_model
from macft.models.portable_configs import config_for_mlx
from macft.recipe import Recipe
from macft.recipe_files import load_recipe, plain_settings
from macft.training.setup import Setup, set_up

WORKLOADS = (
    "short-chats",
    "short-chats-unshared",
    "shared-prompt",
    "full-rows",
    "rows-of-512",
    "classification",
    "preferences",
)
FULL_ROW_TOKENS = 2048


def write_job(name: str, data: Path, folder: Path, common: dict[str, Any], full_rows_per_step: int) -> dict[str, Any]:
    """Writes the first adapter into `folder`, and returns everything else that a trainer needs."""
    folder.mkdir(parents=True)
    settings = common | {"data.valid": "none", "output": folder / "run", "train.batch_size": 8}
    settings |= {"train.learning_rate": 1e-5, "train.schedule": "constant", "train.warmup": 0, "train.max_grad_norm": 0}
    chats = data / "alpaca_style" / "instruction-data.json"
    if name in ("full-rows", "rows-of-512"):
        rows, length = full_rows_per_step * common["train.steps"], FULL_ROW_TOKENS if name == "full-rows" else 512
        settings |= {
            "data.train": write_long_text(data, folder, common["model"], rows, length),
            "data.max_length": length,
            "train.batch_size": full_rows_per_step,
        }
    else:
        settings |= {
            "short-chats": {"data.train": chats},
            "short-chats-unshared": {"data.train": chats, "data.chat_template": "plain"},
            "shared-prompt": {"data.train": data / "openai_tool_calls", "data.chat_template": "plain-tools"},
            "classification": {"data.train": data / "banking77"},
            "preferences": {"data.train": data / "dpo_pairs", "data.max_length": 512, "train.batch_size": 2},
        }[name]
    recipe: Recipe = load_recipe(settings)
    setup = set_up(recipe)
    (folder / "adapter").mkdir()
    metadata = AdapterMetadata(
        setup.dataset.task.name, labels=setup.dataset.labels, pad_token_id=setup.model.tokenizer.pad
    )
    write_adapter(folder / "adapter", Source(setup.model, setup.start, metadata))
    shape, layout = setup.model.spec, setup.model.spec.mlx_layout
    return {
        "mlx_names": {module: layout.mlx_module(module) for module in setup.start.scales},
        # mlx-lm would not read the rope as transformers 5 saves it.
        "mlx_rope": {
            key: value for key, value in config_for_mlx(shape).items() if key in ("rope_theta", "rope_scaling")
        },
        "mixes_rows": any(block.mixes_rows for block in shape.blocks),
        "recipe": plain_settings(recipe),
        "model": str(setup.model.weights().folder),
        "adapter": str(folder / "adapter"),
        "task": setup.dataset.task.name,
        "label_count": len(setup.dataset.labels or ()),
        "steps": [_step(setup, number + 1) for number in range(setup.steps)],
    }


def write_long_text(data: Path, folder: Path, model: str, rows: int, length: int = FULL_ROW_TOKENS) -> Path:
    """One text that macft splits into `rows` examples of `length` tokens."""
    with (data / "movie_sentiment" / "train.tsv").open(encoding="utf-8") as file:
        text = " ".join(row[1] for row in csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    tokenizer = open_model(model).tokenizer
    tokens = tokenizer.encode([text[: 8 * rows * length]])[0][: rows * (length - 1)]
    (folder / "text.jsonl").write_text(json.dumps({"text": tokenizer.decode(tokens)}), encoding="utf-8")
    return folder / "text.jsonl"


def _step(setup: Setup, number: int) -> dict[str, Any]:
    examples, indices = setup.dataset.train, setup.order.step(number)
    rows = [
        {
            "tokens": examples.tokens[span].tolist(),
            "trained": examples.loss_mask[span].tolist(),
            "label": None if examples.labels is None else int(examples.labels[[index]].indices[0]),
        }
        for index in indices
        for span in examples.spans(index)
    ]
    return {"rows": rows, "tokens": sum(len(row["tokens"]) for row in rows), "operations": _operations(setup, indices)}


def _operations(setup: Setup, indices: list[int]) -> int:
    """The arithmetic that a step cannot do without: each distinct token forward, and its input gradient back."""
    shape, shift = setup.model.spec, setup.dataset.task.shift
    arranged = Batcher(shape, shift).arrange(setup.dataset.train, indices)
    tree = arranged.prefix_tree
    pairs = sum(
        (len(tree.flat_indices[index]) ** 2 - shared**2) // 2 for index, shared in zip(tree.order, tree.shared_lengths)
    )
    queries = sum(block.attention.heads * block.attention.head_dim for block in shape.blocks if block.attention)
    in_blocks = shape.active_parameters - shape.parameters + sum(block.parameters for block in shape.blocks)
    head = 4 * shape.vocab_size * shape.hidden_size * arranged.loss_position_count * shift
    last = shape.blocks[-1]
    in_last = sum(math.prod(size) for path, size in last.linears.items() if path in last.per_position)
    unneeded = 0 if shape.pooling == "mean" else tree.token_count - len(set(tree.loss_positions.tolist()))
    return 4 * (in_blocks * tree.token_count - in_last * unneeded) + 12 * queries * pairs + head
