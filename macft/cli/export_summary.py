"""Prints the result of `macft export` for people to read."""

from macft.cli.printing import print_table
from macft.convert.verification.tuning_kept import TuningKept
from macft.json_types import JsonObject


def print_export(result: JsonObject) -> None:
    """Prints where an export was written, and what its verification found."""
    print(f"Wrote and checked {result['out']}")
    check = result["check"]
    is_calibrated = check["checked_on"] is not None
    if is_calibrated:
        _print_tuning_kept(check)
    rows = []
    for name, value in check.items():
        if value is None or value == [] or (is_calibrated and name in TuningKept.__annotations__):
            continue
        if isinstance(value, list):
            value = "; ".join(value)
        rows.append((name.replace("_", " "), value))
    print_table(rows)


def _print_tuning_kept(check: JsonObject) -> None:
    """Prints a quantized export's metrics beside the run's and the base's, and the share of the tuning kept."""
    table = dict(check["metrics"] or {})
    table["KL from the run"] = {"run": 0, "export": check["kl_divergence"]}
    models = ["run", "export"]
    if check["base_kl_divergence"] is not None:
        table["KL from the run"]["base"] = check["base_kl_divergence"]
        models.insert(0, "base")
    print(f"\nOn {check['checked_on']} ({check['rows']:,}):")
    print_table([[name, *(values[model] for model in models)] for name, values in table.items()], ["", *models])

    if check["tuning_survived"] is not None:
        kept_by = check["kept_by"]
        whole = f"the run's gain in {kept_by}" if kept_by in table else "the run's change to the logits"
        requirement = f"No share is required, since {check['why_not_required']}."
        if check["min_kept"] is not None:
            requirement = f"{check['min_kept']:.0%} is required."
        print(f"\nTuning kept: {check['tuning_survived']:.1%} of {whole}. {requirement}")
    print()
