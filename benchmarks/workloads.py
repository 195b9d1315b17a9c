"""Writes the work that every trainer is given: the same tokens, in the same steps, from the same initial adapter."""

import csv
import json
import math
from pathlib import Path

from benchmarks import xquad
from benchmarks.alpaca import alpaca_path
from benchmarks.peers.job import Job, Row, Step
from macft.adapters.metadata import AdapterMetadata
from macft.adapters.source import Source
from macft.adapters.writing import write_adapter
from macft.data.batching.batches import Batcher
from macft.data.batching.prefix_tree import PrefixTree
from macft.models.base import open_model
from macft.models.portable_configs import config_for_mlx
from macft.models.spec import ModelSpec
from macft.recipe import Settings
from macft.recipe_files import load_recipe, plain_settings
from macft.training.setup import Setup, set_up

WORKLOADS = (
    "short-chats",
    "short-chats-unshared",
    "shared-prompt",
    "shared-passages",
    "full-rows",
    "rows-of-512",
    "classification",
    "preferences",
)
FULL_ROW_TOKENS = 2048
FULL_ROW_LENGTHS = {"full-rows": FULL_ROW_TOKENS, "rows-of-512": 512}
_MAX_CHARACTERS_PER_TOKEN = 8  # On average. It only spares tokenizing the rest of the text.

# A frozen weight has one matmul forward and one backward, each of two operations.
FLOPS_PER_PARAMETER = 4
# For a query and a key, attention has two matmuls forward and four backward.
_FLOPS_PER_QUERY_DIMENSION = 12


def write_job(workload: str, data: Path, folder: Path, common_settings: Settings, full_rows_per_step: int) -> Job:
    """Writes the initial adapter into `folder`, and returns everything else that a trainer needs."""
    folder.mkdir(parents=True)
    settings = common_settings | {
        "data.valid": "none",
        "output": folder / "run",
        "train.batch_size": 8,
        "train.learning_rate": 1e-5,
        "train.schedule": "constant",
        "train.warmup": 0,
        "train.max_grad_norm": 0,
    }
    if workload in FULL_ROW_LENGTHS:
        length = FULL_ROW_LENGTHS[workload]
        rows = full_rows_per_step * common_settings["train.steps"]
        settings["data.train"] = write_long_text(data, folder, common_settings["model"], rows, length)
        settings["data.max_length"] = length
        settings["train.batch_size"] = full_rows_per_step
    elif workload == "shared-passages":
        settings["data.train"] = xquad.write_chats(folder / "xquad.jsonl", xquad.read_articles(data))
    else:
        settings |= _data_settings(workload, data)
    recipe = load_recipe(settings)
    setup = set_up(recipe)
    write_initial_adapter(setup, folder / "adapter")

    step_numbers = list(range(1, setup.steps + 1))
    full_steps = len(setup.dataset.train) // recipe.train.batch_size
    if setup.order.groups and setup.steps < full_steps:
        # An epoch's first steps share a little more than the rest, since fewer of their bundles have been cut.
        step_numbers = [1 + (2 * number - 1) * full_steps // (2 * setup.steps) for number in step_numbers]

    spec = setup.model.spec
    # mlx-lm would not read RoPE's settings as transformers 5 saves them.
    mlx_rope = {key: value for key, value in config_for_mlx(spec).items() if key in ("rope_theta", "rope_scaling")}
    return Job(
        mlx_names={module: spec.mlx_layout.mlx_module(module) for module in setup.initial_adapter.scales},
        mlx_rope=mlx_rope,
        mixes_rows=any(block.has_convolution_or_recurrence for block in spec.blocks),
        recipe=plain_settings(recipe),
        model=str(setup.model.weights().folder),
        adapter=str(folder / "adapter"),
        task=setup.dataset.task.name,
        label_count=len(setup.dataset.labels or ()),
        step_numbers=step_numbers,
        steps=[_job_step(setup, number) for number in step_numbers],
    )


def write_long_text(data: Path, folder: Path, model: str, rows: int, length: int = FULL_ROW_TOKENS) -> Path:
    """Writes one text that macft splits into `rows` examples of `length` tokens, and returns its file."""
    with (data / "movie_sentiment" / "train.tsv").open(encoding="utf-8") as file:
        reviews = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        text = " ".join(review[1] for review in reviews)
    text = text[: _MAX_CHARACTERS_PER_TOKEN * rows * length]
    tokenizer = open_model(model).tokenizer
    (tokens,) = tokenizer.encode([text])
    tokens = tokens[: rows * (length - 1)]

    path = folder / "text.jsonl"
    path.write_text(json.dumps({"text": tokenizer.decode(tokens)}), encoding="utf-8")
    return path


def flops_per_attention_pair(spec: ModelSpec) -> int:
    """Returns the operations, forward and backward in all blocks, for one token to attend to one other."""
    query_dimensions = 0
    for block in spec.blocks:
        if block.attention:
            query_dimensions += block.attention.heads * block.attention.head_dim
    return _FLOPS_PER_QUERY_DIMENSION * query_dimensions


def attention_pairs(tree: PrefixTree) -> list[float]:
    """Returns, for each sequence, the query-key pairs of causal attention outside its shared prefix."""
    pairs = []
    for index, shared_length in zip(tree.order, tree.shared_lengths):
        length = len(tree.flat_indices[index])
        pairs.append((length**2 - shared_length**2) / 2)
    return pairs


def _data_settings(workload: str, data: Path) -> Settings:
    """Returns the settings of a workload that reads a public data set as it is."""
    settings_by_workload: dict[str, Settings] = {
        "short-chats": {"data.train": alpaca_path(data)},
        "short-chats-unshared": {"data.train": alpaca_path(data), "data.chat_template": "plain"},
        "shared-prompt": {"data.train": data / "openai_tool_calls", "data.chat_template": "plain-tools"},
        "classification": {"data.train": data / "banking77"},
        "preferences": {"data.train": data / "dpo_pairs", "data.max_length": 512, "train.batch_size": 2},
    }
    return settings_by_workload[workload]


def write_initial_adapter(setup: Setup, folder: Path) -> None:
    """Writes the adapter that a run starts from into a new folder, for its peers to start from too."""
    folder.mkdir()
    dataset = setup.dataset
    metadata = AdapterMetadata(
        dataset.task.name, output=dataset.task.output, labels=dataset.labels, pad_token_id=setup.model.tokenizer.pad
    )
    write_adapter(folder, Source(setup.model, setup.initial_adapter, metadata))


def _job_step(setup: Setup, number: int) -> Step:
    """Returns the rows that macft trains on in a step, counted from 1."""
    examples = setup.dataset.train
    indices = setup.order.step(number)
    rows = []
    for index in indices:
        label = None
        if examples.labels is not None:
            label = int(examples.labels[[index]].indices[0])
        for span in examples.spans(index):
            row = Row(tokens=examples.tokens[span].tolist(), trained=examples.loss_mask[span].tolist(), label=label)
            rows.append(row)
    tokens = sum(len(row["tokens"]) for row in rows)
    return Step(rows=rows, tokens=tokens, operations=_required_flops(setup, indices))


def _required_flops(setup: Setup, indices: list[int]) -> int:
    """Counts the operations that a step cannot do without: each distinct token forward, and its input gradient back."""
    spec = setup.model.spec
    shift = setup.dataset.task.shift
    arrangement = Batcher(spec, shift).arrange(setup.dataset.train, indices)
    tree = arrangement.prefix_tree

    inactive_parameters = spec.parameters - spec.active_parameters  # The experts that a token is not routed to.
    block_parameters = sum(block.parameters for block in spec.blocks) - inactive_parameters
    in_blocks = FLOPS_PER_PARAMETER * block_parameters * tree.token_count

    # After its attention, the last block need not compute positions that have no loss. Mean pooling reads them all.
    skippable = 0
    if spec.pooling != "mean":
        last_block = spec.blocks[-1]
        shapes = [shape for path, shape in last_block.linears.items() if path in last_block.per_position]
        skippable_parameters = sum(math.prod(shape) for shape in shapes)
        positions_without_loss = tree.token_count - len(set(tree.loss_positions.tolist()))
        skippable = FLOPS_PER_PARAMETER * skippable_parameters * positions_without_loss

    pairs = sum(math.floor(count) for count in attention_pairs(tree))
    in_attention = flops_per_attention_pair(spec) * pairs

    # A classifier has a shift of 0, and no lm_head.
    lm_head_parameters = spec.vocab_size * spec.hidden_size * shift
    in_lm_head = FLOPS_PER_PARAMETER * lm_head_parameters * arrangement.loss_position_count
    return in_blocks - skippable + in_attention + in_lm_head
