"""Judges how much of the tuning a quantized export has kept, in the terms in which its run was measured."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypedDict

import numpy as np

from macft.backends.devices import Device
from macft.convert.request import ExportRequest
from macft.convert.verification.contents import CheckFailed
from macft.convert.verification.measuring import Measurements, Model, base_model, measure
from macft.errors import MacftError
from macft.files import read_json
from macft.notices import notice
from macft.ownership.records import RUN
from macft.tasks.metrics.confidence_intervals import Jackknife, Measure

# A tuning that moves the logits by less than this variance, on average, has moved them by no more than rounding.
_NEGLIGIBLE_VARIANCE = 1e-9


class TuningKept(TypedDict):
    """The part of an export's check that compares it with its run. Without calibration, most of it is None."""

    tuning_survived: float | None
    """For rounded weights, the share of the tuning that the export has kept."""
    kept_by: str | None
    """What that is a share of: the run's gain in the metric of this name, or its change to the `logits`."""
    min_kept: float | None
    """The share that was required, if one was."""
    why_not_required: str | None
    """Why none was, as when the run's gain is within noise."""
    metrics: dict[str, dict[str, float]] | None
    """By the metric's name, its value for the `base`, the `run` and the `export`."""
    kl_divergence: float | None
    """The mean KL divergence of the export's next-token distribution from the run's, in nats."""
    base_kl_divergence: float | None
    """The same for the base, which shows how far the tuning went."""
    checked_on: str | None
    """The kind of rows that all of this was measured on. The export was calibrated on none of them."""
    rows: int | None
    """How many of them."""


NOT_MEASURED = TuningKept(
    tuning_survived=None,
    kept_by=None,
    min_kept=None,
    why_not_required=None,
    metrics=None,
    kl_divergence=None,
    base_kl_divergence=None,
    checked_on=None,
    rows=None,
)


@dataclass(frozen=True)
class _Share:
    """A share of the tuning, and what can be concluded from it."""

    value: float
    at_most: float
    """The largest share that the measurement allows. The export fails if this is too low."""
    kept_by: str
    why_not_required: str | None = None


def check_tuning_kept(
    request: ExportRequest, exported: Model, device: Device, offered_bits: Iterable[int | None], not_checked: list[str]
) -> TuningKept:
    """Measures a calibrated export beside its source and the base, and raises `CheckFailed` if it keeps too little.

    `offered_bits` are those that the format can write. What cannot be checked is added to `not_checked`.
    """
    calibration = request.calibration
    assert calibration
    source = request.source
    models = {}
    try:
        base = base_model(source, calibration.check_task)
    except MacftError as error:
        not_checked.append(f"The share of the tuning kept: it needs the base. {str(error).removesuffix('.')}")
        base = None
    if base:
        models["base"] = base
    elif calibration.check_task and calibration.check_task.has_reference:
        calibration = replace(calibration, check_task=None)
    models["run"] = Model(source.model.weights(source.bits), source.adapter)
    models["export"] = exported
    measured = measure(models, calibration, device)

    result = NOT_MEASURED.copy()
    result["metrics"] = _metric_table(measured) or None
    result["kl_divergence"] = float(measured.predictions.export_kl.mean())
    result["checked_on"] = calibration.checked_on
    result["rows"] = measured.rows
    if not base:
        return result
    result["base_kl_divergence"] = float(measured.predictions.base_kl.mean())

    share = _share_kept(request, measured)
    if share is None:
        return result
    result["tuning_survived"] = share.value
    result["kept_by"] = share.kept_by
    result["why_not_required"] = share.why_not_required
    if not share.why_not_required:
        result["min_kept"] = request.min_kept

    if request.min_kept and share.value < request.min_kept:
        ways_out = _ways_to_keep_more(request, offered_bits)
        if share.why_not_required or share.at_most >= request.min_kept:
            notice(f"Only about {_percent(share.value)} of the tuning survived the rounding. To keep more, {ways_out}.")
        else:
            raise CheckFailed(_failure(result, share, request.min_kept, ways_out))
    return result


def _metric_table(measured: Measurements) -> dict[str, dict[str, float]]:
    table: dict[str, dict[str, float]] = {}
    for model_name, measures in measured.measures.items():
        for metric_name, measure_of_model in measures.items():
            table.setdefault(metric_name, {})[model_name] = measure_of_model.value
    return table


def _share_kept(request: ExportRequest, measured: Measurements) -> _Share | None:
    """Returns the share of the run's gain that the export has, or else the share of the run's change to the logits."""
    assert request.calibration
    task = request.calibration.check_task
    why_not_required: str | None
    if task:
        base, run, export = (measured.measures[name][task.export_metric] for name in ("base", "run", "export"))
        if run.change_from(base) == "better":
            share = _share_of_gain(base, run, export)
            # Whatever rounding adds to a loss is lost. Its effect on a margin is noise, which may go either way.
            at_most = share.value if task.export_metric == "loss" else _upper_end(share)
            return _Share(share.value, at_most, task.export_metric)
        why_not_required = f"on these rows, the run has no gain in {task.export_metric} that is more than noise"
    else:
        why_not_required = _why_no_gain_is_known(request)

    logit_share = _share_of_logit_change(measured)
    if logit_share is None:
        return None
    return _Share(logit_share.value, _upper_end(logit_share), "logits", why_not_required)


def _share_of_gain(base: Measure, run: Measure, export: Measure) -> Measure:
    base_replicates = np.array(base.replicates)
    replicates = (np.array(export.replicates) - base_replicates) / (np.array(run.replicates) - base_replicates)
    return Measure("share", export.gain_over(base) / run.gain_over(base), run.rows, replicates.tolist())


def _share_of_logit_change(measured: Measurements) -> Measure | None:
    """Returns how far the export's logits lie on the way from the base's (0) to the run's (1), if those differ."""
    changes = measured.predictions
    if changes.variance.mean() < _NEGLIGIBLE_VARIANCE:
        return None
    jackknife = Jackknife(measured.row_of_position)
    variances = np.maximum(jackknife.sums(changes.variance), _NEGLIGIBLE_VARIANCE)
    replicates = jackknife.sums(changes.covariance) / variances
    value = float(changes.covariance.sum() / changes.variance.sum())
    return Measure("share", value, measured.rows, replicates.tolist())


def _upper_end(share: Measure) -> float:
    """Returns the upper end of a share's 95% confidence interval. One row sets no bound."""
    interval = share.interval
    return interval[1] if interval else math.inf


def _why_no_gain_is_known(request: ExportRequest) -> str | None:
    """For rows that have no metric, returns None if the run itself found a gain on them, as a reward run may."""
    assert request.calibration
    run = request.source.origin
    if request.calibration.checked_on == "general text":
        return "there are too few rows of the tuning's own kind to measure a gain on"
    if run is None or request.calibration.checked_on != "validation rows":
        return "the run's gain can be measured only on validation rows"
    changes = read_json(run / RUN).get("result", {}).get("measures", {})
    if any(change["change"] == "better" for change in changes.values()):
        return None
    return "the run has found no gain that is more than noise"


def _ways_to_keep_more(request: ExportRequest, offered_bits: Iterable[int | None]) -> str:
    assert request.bits and request.calibration
    more_bits = [bits for bits in offered_bits if bits and bits > request.bits]
    way = "leave out --quantize"
    if more_bits:
        way = f"use more bits, such as --quantize {min(more_bits)}"
    if request.calibration.training is None:
        return f"name training rows with --data FILE, or {way}"
    return way


def _failure(result: TuningKept, share: _Share, min_kept: float, ways_out: str) -> str:
    """Returns the reason for `CheckFailed`, with the figures behind it and the ways out."""
    reason = f"it keeps {_percent(share.value)} of the tuning, and {min_kept:.0%} is required."
    values = (result["metrics"] or {}).get(share.kept_by)
    if values:
        reason += (
            f" On {result['rows']:,} {result['checked_on']}, its {share.kept_by} is {values['export']:.4g}, "
            f"the run's is {values['run']:.4g}, and the base's is {values['base']:.4g}."
        )
    reason += f" Its KL divergence from the run is {result['kl_divergence']:.3g}."
    passing_share = max(0, math.floor(20 * share.value) / 20)
    return f"{reason} To keep more, {ways_out}. To accept this, add --min-kept {passing_share:g}"


def _percent(share: float) -> str:
    """Rounds down, so that 79.9% is not shown as the 80% that it misses."""
    return f"{math.floor(100 * max(share, 0))}%"
