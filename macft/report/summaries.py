"""A plan and a data set, as the plain values that `--json` prints."""

from dataclasses import asdict
from typing import Any

import numpy as np

from macft.planning.advice import changes_that_fit, longest_that_fits
from macft.planning.duration import Rates, run_seconds
from macft.planning.planner import Plan
from macft.recipe import Recipe
from macft.tasks.dataset import Dataset

_BINS = 8


def plan_summary(plan: Plan, recipe: Recipe, disk_bytes: int, rates: Rates | None) -> dict[str, Any]:
    device = plan.device
    return {
        "fits": plan.fits,
        "peak_bytes": plan.footprint.total,
        "budget_bytes": device.budget,
        "backend": device.backend,
        "device": device.name,
        "dtype": device.dtype,
        "quantize": plan.work.bits or "none",
        "support": plan.work.architecture.support,
        "memory": asdict(plan.footprint),
        "machine": plan.runtime.settings,
        "blocks": plan.work.architecture.num_layers,
        "disk_bytes": disk_bytes,
        "seconds": run_seconds(plan, rates) if rates and plan.fits else None,
        "rates": rates and ("measured" if rates.is_measured else "published"),
        "longest_example": int(plan.work.examples.lengths.max()),
        "longest_that_fits": longest_that_fits(plan, recipe.machine),
        "changes_that_fit": [] if plan.fits else changes_that_fit(plan, recipe),
    }


def data_summary(dataset: Dataset, show: int) -> dict[str, Any]:
    reading, train = dataset.reading, dataset.train
    splits = [split for split in (train, dataset.valid) if split is not None]
    firsts = [(split.rows[index], index, split) for split in splits for index in range(min(show, len(split)))]
    lengths = np.concatenate([split.lengths.max(axis=1) for split in splits])
    edges = np.unique(np.linspace(lengths.min(), lengths.max() + 1, _BINS + 1).astype(int))
    duplicates, leaked = (
        [dict(zip(("file", "line"), reading.place(row))) for row in rows.tolist()]
        for rows in (dataset.duplicates(), dataset.overlap.rows if dataset.overlap else np.zeros(0, int))
    )
    summary = {
        "task": dataset.task.name,
        "rows": dataset.row_counts,
        "skipped": [asdict(entry) for entry in reading.skipped],
        "unused": [asdict(entry) for entry in reading.unused.values()],
        "labels": dataset.labels,
        "examples": [_example(dataset, split, index) for _, index, split in sorted(firsts, key=lambda e: e[:2])[:show]],
        "recognised": list(reading.shapes),
        "chat_template": reading.template and reading.template.name,
        "template_options": reading.choice.all_options if reading.choice and reading.template else {},
        "tokens": len(train.tokens),
        "lengths": [
            {"from": int(low), "to": int(high) - 1, "examples": int(count)}
            for low, high, count in zip(edges, edges[1:], np.histogram(lengths, edges)[0])
        ],
        "max_length": reading.max_length,
        "cut": len(reading.cut),
        "split": reading.split_texts,
        "duplicates": duplicates,
        "in_train_and_valid": leaked,
    }
    if dataset.labels and train.labels is not None:
        counts = dict(zip(dataset.labels, train.labels.sum(axis=0).tolist()))
        return summary | {"label_counts": counts, "rare_labels": reading.rare_labels}
    return summary | {"trained_tokens": int(np.count_nonzero(train.loss_mask))}


def _example(dataset: Dataset, split: Any, index: int) -> dict[str, Any]:
    sides = [
        {"tokens": split.tokens[s].tolist(), "trained": split.loss_mask[s].astype(int).tolist()}
        for s in split.spans(index)
    ]
    file, line = dataset.reading.place(int(split.rows[index]))
    place = {"file": file, "line": line, "split": "train" if split is dataset.train else "valid"}
    if dataset.labels:
        names = [dataset.labels[label] for label in split.labels[[index]].indices]
        return {"tokens": sides[0]["tokens"], "labels": names, **place}
    if note := dataset.task.example_note(split, index):
        place["note"] = note
    return sides[0] | ({"rejected": sides[1]} if len(sides) > 1 else {}) | place
