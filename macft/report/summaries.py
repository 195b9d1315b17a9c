"""Summarizes a plan and a data set in the plain values that `macft plan --json` and `macft data --json` print."""

from dataclasses import asdict
from itertools import compress
from typing import NotRequired, TypedDict

import numpy as np

from macft.data.batching.order import DataOrder
from macft.data.examples import Examples
from macft.inference.teacher.plan import TeacherPlan
from macft.json_types import JsonObject
from macft.planning.advice import changes_that_fit, longest_that_fits
from macft.planning.duration import Rates, run_seconds
from macft.planning.planner import Plan
from macft.recipe import Recipe
from macft.report.image_summaries import ImageSummary, ShownImage, image_summary, shown_images
from macft.tasks.common.row_reader import RareLabel
from macft.tasks.datasets.dataset import Dataset
from macft.tasks.datasets.source_summaries import SourceSummary, source_summaries

_HISTOGRAM_BINS = 8


class TeacherSummary(TypedDict):
    """The plan of a teacher's pass. Each answer that it has to write counts as if it ran to its limit."""

    fits: bool
    peak_bytes: int
    blocks: int
    stream: int
    """How many of its blocks are read from disk in each pass."""
    tokens: int
    answers: int
    logits_bytes: int
    disk_bytes: int
    """The logits, with its download and any quantized weights."""
    seconds: float | None


class ReplaySummary(TypedDict):
    """The plan of the answers that `train.replay` needs. Each counts as if it ran to its limit."""

    answers: int
    peak_bytes: int
    seconds: float | None


class PlanSummary(TypedDict):
    """The result of `macft plan`."""

    fits: bool
    peak_bytes: int
    budget_bytes: int
    backend: str
    device: str
    dtype: str
    quantize: int | str
    """The bits of the base weights, or `none`."""
    support: str
    """Whether the model's family is `verified`."""
    memory: dict[str, int]
    """The bytes in each part of the peak."""
    machine: JsonObject
    """The `machine.*` settings that the planner chose."""
    blocks: int
    disk_bytes: int
    seconds: float | None
    rates: str | None
    """Whether `seconds` comes from `measured` speeds or from `published` ones."""
    longest_example: int
    longest_that_fits: int
    changes_that_fit: list[str]
    """For a run that does not fit, the changes to its recipe that would each make it fit."""
    teacher: NotRequired[TeacherSummary]
    replay: NotRequired[ReplaySummary]


def plan_summary(plan: Plan, recipe: Recipe, disk_bytes: int, rates: Rates | None) -> PlanSummary:
    """Summarizes a plan. Without `rates`, it has no duration."""
    seconds = None
    rates_source = None
    if rates:
        rates_source = "measured" if rates.is_measured else "published"
        if plan.fits:
            seconds = run_seconds(plan, rates)
    device = plan.device
    workload = plan.workload
    memory = asdict(plan.footprint)
    if not workload.image_work:
        del memory["vision_tower"]
    return PlanSummary(
        fits=plan.fits,
        peak_bytes=plan.footprint.total,
        budget_bytes=device.budget,
        backend=device.backend,
        device=device.name,
        dtype=device.dtype,
        quantize=workload.bits or "none",
        support=workload.spec.support,
        memory=memory,
        machine=plan.runtime.settings,
        blocks=workload.spec.num_hidden_layers,
        disk_bytes=disk_bytes,
        seconds=seconds,
        rates=rates_source,
        longest_example=int(workload.examples.lengths.max()),
        longest_that_fits=longest_that_fits(plan, recipe.machine),
        changes_that_fit=[] if plan.fits else changes_that_fit(plan, recipe),
    )


def with_replay(training: PlanSummary, planned: TeacherPlan, rates: Rates | None) -> PlanSummary:
    """Adds the starting model's answers to the summary of training. They are written first, with that model alone."""
    seconds = planned.seconds(rates) if rates and planned.plan.fits else None
    replay = ReplaySummary(answers=planned.answers, peak_bytes=planned.plan.footprint.total, seconds=seconds)
    summary = training.copy()
    summary["replay"] = replay
    summary["peak_bytes"] = max(training["peak_bytes"], replay["peak_bytes"])
    if training["seconds"] and seconds:
        summary["seconds"] = training["seconds"] + seconds
    return summary


def with_teacher(training: PlanSummary, planned: TeacherPlan, disk_bytes: int, rates: Rates | None) -> PlanSummary:
    """Adds a teacher's pass to the summary of training. It runs first and alone, so the larger of the peaks counts."""
    plan = planned.plan
    teacher = TeacherSummary(
        fits=plan.fits,
        peak_bytes=plan.footprint.total,
        blocks=plan.workload.spec.num_hidden_layers,
        stream=plan.runtime.stream,
        tokens=planned.tokens,
        answers=planned.answers,
        logits_bytes=planned.logits_bytes,
        disk_bytes=disk_bytes,
        seconds=planned.seconds(rates) if rates and plan.fits else None,
    )
    summary = training.copy()
    summary["teacher"] = teacher
    summary["peak_bytes"] = max(training["peak_bytes"], teacher["peak_bytes"])
    summary["disk_bytes"] += disk_bytes
    summary["seconds"] = None
    if training["seconds"] and teacher["seconds"]:
        summary["seconds"] = training["seconds"] + teacher["seconds"]
    if not plan.fits:  # Only a change that helps the teacher would do.
        summary["fits"] = False
        summary["longest_that_fits"] = min(training["longest_that_fits"], planned.longest_that_fits())
        summary["changes_that_fit"] = []
        if summary["longest_that_fits"]:
            summary["changes_that_fit"] = [f"data.max_length={summary['longest_that_fits']}"]
    return summary


class ShownExample(TypedDict, total=False):
    """A tokenized example. A classifier's has `labels`, and a language model's has `trained`.

    A tagger's has both, with a label for each token that is trained.
    """

    tokens: list[int]
    trained: list[int]
    """The loss mask: 1 for each token that is in the loss."""
    rejected: "ShownExample"
    """For a preference pair, the `tokens` and `trained` of its second sequence."""
    labels: list[str]
    negatives: list[list[int]]
    """For a reranker, the tokens of the query with each passage that is to rank below the first."""
    images: list[ShownImage]
    file: str
    line: int
    split: str
    note: str


LengthBin = TypedDict("LengthBin", {"from": int, "to": int, "examples": int})
"""How many examples have a length in this range, both ends included."""


class PrefixGroupSummary(TypedDict):
    """The training examples that are put into steps together, because they have a long prefix in common."""

    groups: int
    examples: int
    saved_tokens: int
    """How many fewer tokens the first epoch computes because of that."""
    saved_share: float
    """Those tokens' share of that epoch's."""


class DataSummary(TypedDict):
    """The result of `macft data`. A list of rows gives the `file` and the `line` of each."""

    task: str
    rows: dict[str, int]
    """The number of rows in each split."""
    skipped: list[JsonObject]
    """The rows that gave no example, each with its `reason`."""
    unused: list[JsonObject]
    """The parts of rows that were left out, each with `what` it is and how many `rows` have it."""
    labels: list[str] | None
    examples: list[ShownExample]
    recognised: list[str]
    """The formats of the rows, in words."""
    chat_template: str | None
    template_options: JsonObject
    tokens: int
    lengths: list[LengthBin]
    max_length: int
    cut: int
    """How many rows were truncated to `max_length`."""
    split: int
    """How many long texts were split into several examples."""
    prefix_groups: PrefixGroupSummary | None
    """None if the order is a plain shuffle."""
    duplicates: list[JsonObject]
    in_train_and_valid: list[JsonObject]
    label_counts: NotRequired[dict[str, int]]
    rare_labels: NotRequired[list[RareLabel]]
    trained_tokens: NotRequired[int]
    """For a language model, how many of the training tokens are in the loss."""
    images: NotRequired[ImageSummary]
    sources: NotRequired[list[SourceSummary]]


def data_summary(dataset: Dataset, order: DataOrder, show: int) -> DataSummary:
    """Summarizes a data set, with its first `show` examples in full."""
    reader = dataset.reader
    train = dataset.train
    template_options = {}
    if reader.choice and reader.template:
        template_options = reader.choice.all_options
    rows_in_both_splits = []
    if dataset.overlap:
        rows_in_both_splits = _places(dataset, dataset.overlap.rows)

    summary = DataSummary(
        task=dataset.task.name,
        rows=dataset.row_counts,
        skipped=[asdict(entry) for entry in reader.skipped],
        unused=[asdict(entry) for entry in reader.unused.values()],
        labels=dataset.labels,
        examples=_first_examples(dataset, show),
        recognised=list(reader.shapes),
        chat_template=reader.template.name if reader.template else None,
        template_options=template_options,
        tokens=len(train.tokens),
        lengths=_length_histogram(dataset),
        max_length=reader.max_length,
        cut=len(reader.cut),
        split=reader.split_texts,
        prefix_groups=_prefix_group_summary(train, order),
        duplicates=_places(dataset, dataset.duplicates()),
        in_train_and_valid=rows_in_both_splits,
    )
    if dataset.labels and train.labels is not None:
        counts = train.labels.sum(axis=0).tolist()
        summary["label_counts"] = dict(zip(dataset.labels, counts))
        summary["rare_labels"] = reader.rare_labels
    elif dataset.task.output.has_lm_head:
        summary["trained_tokens"] = int(np.count_nonzero(train.loss_mask))
    if dataset.mix.is_mixed:
        summary["sources"] = source_summaries(dataset, order)
    if any(split.images for split in _splits(dataset)):
        summary["images"] = image_summary(_splits(dataset))
    return summary


def _prefix_group_summary(train: Examples, order: DataOrder) -> PrefixGroupSummary | None:
    if not order.groups:
        return None
    sizes = order.groups.sizes
    sizes = sizes[sizes > 1]
    saved_tokens = int(order.saved_tokens(epoch=0).sum())
    saved_share = saved_tokens / int(train.lengths[order.epoch(0)].sum())
    return PrefixGroupSummary(
        groups=len(sizes), examples=int(sizes.sum()), saved_tokens=saved_tokens, saved_share=saved_share
    )


def _splits(dataset: Dataset) -> list[Examples]:
    if dataset.valid is None:
        return [dataset.train]
    return [dataset.train, dataset.valid]


def _places(dataset: Dataset, row_numbers: np.ndarray) -> list[JsonObject]:
    places = []
    for number in row_numbers.tolist():
        file, line = dataset.reader.place(number)
        places.append({"file": file, "line": line})
    return places


def _length_histogram(dataset: Dataset) -> list[LengthBin]:
    # A preference pair counts with its longer sequence.
    lengths = np.concatenate([split.lengths.max(axis=1) for split in _splits(dataset)])
    edges = np.linspace(lengths.min(), lengths.max() + 1, _HISTOGRAM_BINS + 1)
    edges = np.unique(edges.astype(int))
    counts, _ = np.histogram(lengths, edges)
    bins: list[LengthBin] = []
    for low, high, count in zip(edges, edges[1:], counts):
        bins.append({"from": int(low), "to": int(high) - 1, "examples": int(count)})
    return bins


def _first_examples(dataset: Dataset, count: int) -> list[ShownExample]:
    """Returns the examples that come first in the data files, whichever split they are in."""
    candidates = []
    for split in filter(None, [dataset.train_without_replay, dataset.valid]):
        for index in range(min(count, len(split))):
            candidates.append((split, index))

    def file_order(candidate: tuple[Examples, int]) -> tuple[int, int]:
        split, index = candidate
        return split.rows[index], index

    candidates.sort(key=file_order)
    return [_shown_example(dataset, split, index) for split, index in candidates[:count]]


def _shown_example(dataset: Dataset, split: Examples, index: int) -> ShownExample:
    spans = split.spans(index)
    if not dataset.task.output.has_lm_head:
        labels = dataset.task.example_labels(split, index)
        example = ShownExample(tokens=split.tokens[spans[0]].tolist(), labels=labels)
        if split.tags is not None:
            example |= _shown_sequence(split, spans[0])
        if len(spans) > 1 and split.values is not None:
            negatives = compress(spans, split.values[index] == 0)
            example["negatives"] = [split.tokens[span].tolist() for span in negatives]
    else:
        example = _shown_sequence(split, spans[0])
        if len(spans) > 1:
            example["rejected"] = _shown_sequence(split, spans[1])

    images = shown_images(split, spans[0])
    if images:
        example["images"] = images
        if "rejected" in example:
            example["rejected"]["images"] = shown_images(split, spans[1])

    example["file"], example["line"] = dataset.reader.place(int(split.rows[index]))
    example["split"] = "valid" if split is dataset.valid else "train"
    note = dataset.task.example_note(split, index)
    if note:
        example["note"] = note
    return example


def _shown_sequence(split: Examples, span: slice) -> ShownExample:
    return ShownExample(tokens=split.tokens[span].tolist(), trained=split.loss_mask[span].astype(int).tolist())
