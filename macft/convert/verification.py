"""Loading an export again, and comparing it with its source on a few inputs."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from macft.adapters.source import Source
from macft.backends.choice import backend_module, is_installed
from macft.backends.devices import Device
from macft.convert.format import CHECKED_TOKENS, SAMPLE_TEXTS, CheckFailed, ExportFormat
from macft.convert.outputs import checking_device, outputs
from macft.convert.request import Request
from macft.data.examples import Examples
from macft.errors import first_line, is_importable
from macft.models.tokenization.loading import has_tokenizer
from macft.notices import notice

_INPUTS = 3
# Weights that are rounded as they should be can still be too coarse for a model. Past these errors, it is lost.
_TOLERANCES: dict[str | int, float] = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.15}
_TOLERANCES |= {8: 0.2, 6: 0.4, 5: 0.6, 4: 0.8, 3: 1.2, 2: 1.5}
_LIBRARY_TOLERANCE = 0.01  # mlx-lm rounds Gemma 3's embedding scale to bfloat16.
# A library loads the whole model at once, which for a larger one would need more memory than training did.
_MOST_PARAMETERS_FOR_LIBRARY = 600_000_000
_WORRYING_SURVIVAL = 0.8


def verify(export_format: ExportFormat, request: Request, folder: Path) -> dict[str, Any]:
    """Compares the export's tensors and outputs with the source's, and then its outputs in its own library."""
    source = request.source
    sequences = _inputs(source)
    weights, adapter = export_format.read_back(request, folder)
    tolerance = _TOLERANCES[export_format.rounding(request)]
    check: dict[str, Any] = {
        "passed": True,
        "max_gap": None,
        "relative_gap": None,
        "tolerance": tolerance,
        "inputs": len(sequences),
        "tuning_survived": None,
        "merged_into": request.merge_into if source.bits and export_format.merges_lora(request) else None,
    }
    device = checking_device(request.base, export_format.library.backend)
    if not device:
        reason = "Its outputs: running it needs mlx or torch installed. Each tensor was checked"
        return check | {"inputs": 0} | _not_checked(reason)

    expected = outputs(request.base, source.adapter, sequences, device, checks=True)
    exported = outputs(weights, adapter, sequences, device)
    gap = _relative_gap(exported, expected)
    if not gap <= tolerance:
        raise CheckFailed(f"its outputs are {gap:.1%} off, and {tolerance:.1%} is allowed")
    check["max_gap"] = float(np.abs(exported - expected).max())
    check["relative_gap"] = gap
    is_rounded = request.quantize or request.dtype != "float32"
    if source.adapter.changes_blocks and is_rounded:
        check["tuning_survived"] = _tuning_survived(request, sequences, device, exported, expected)
    return check | _library_check(export_format, request, folder, sequences, exported)


def _tuning_survived(
    request: Request, sequences: list[np.ndarray], device: Device, exported: np.ndarray, expected: np.ndarray
) -> float | None:
    source = request.source
    base = request.base
    if request.merge_into == "original" and source.bits and request.quantize == source.bits:
        # The adapter learned to offset this very rounding, which would pass for lost tuning beside the originals.
        base = source.model.weights(source.bits)
        expected = outputs(base, source.adapter, sequences, device)
    untuned = outputs(base, source.adapter.without_lora(), sequences, device)
    return _survival(exported - untuned, expected - untuned)


def _library_check(
    export_format: ExportFormat, request: Request, folder: Path, sequences: list[np.ndarray], exported: np.ndarray
) -> dict[str, Any]:
    """The same files, in the library that they are for."""
    source = request.source
    library = export_format.library
    obstacle = _obstacle(export_format, request)
    if obstacle:
        return _not_checked(f"Loading in {library.name}: {obstacle}")
    assert library.backend
    base, adapter = (source.model.weights().folder, folder) if export_format.is_adapter else (folder, None)
    try:
        in_library = backend_module(library.backend, "reference").outputs(
            base, adapter, source.metadata.labels, sequences, source.model.architecture.vocab_size
        )
    except (ValueError, TypeError, KeyError) as error:
        raise CheckFailed(f"{library.name} cannot load it ({first_line(error)[:150]})") from error
    if in_library is None:
        return _not_checked(
            f"Loading in {library.name}: it cannot read the base as it is stored; export the base to mlx first"
        )
    gap = _relative_gap(in_library, exported)
    if not gap <= _LIBRARY_TOLERANCE:
        raise CheckFailed(f"in {library.name}, its outputs are {gap:.1%} off")
    return {"library": library.name, "library_gap": gap, "not_checked": []}


def _obstacle(export_format: ExportFormat, request: Request) -> str | None:
    library = export_format.library
    if not library.backend:
        return "macft read the file back with the gguf library, and did not run it or its tokenizer there"
    if not (is_installed(library.backend) and is_importable(library.package)):
        return f"it needs {library.name} and {library.backend} installed"
    parameters = sum(math.prod(weight.shape) for weight in request.base.stored.values())
    if parameters > _MOST_PARAMETERS_FOR_LIBRARY:
        return "it would load the whole model into memory"
    return export_format.why_library_cannot_load(request)


def _not_checked(reason: str) -> dict[str, Any]:
    return {"library": None, "library_gap": None, "not_checked": [reason]}


def _inputs(source: Source) -> list[np.ndarray]:
    """Held-out rows where there are some, since the tuning shows most on them."""
    architecture = source.model.architecture
    length = min(CHECKED_TOKENS, architecture.context)
    if source.held_out:
        examples = Examples.load(source.held_out)
        return [examples.sequences(index)[0][-length:] for index in range(min(len(examples), _INPUTS))]
    if not has_tokenizer(source.model.tokenizer_folder):
        return list(np.random.default_rng(0).integers(3, architecture.vocab_size, (_INPUTS, min(length, 24))))
    tokenizer = source.model.tokenizer
    return [np.array((tokenizer.frame[0] + ids)[:length]) for ids in tokenizer.encode(SAMPLE_TEXTS)]


def _relative_gap(found: np.ndarray, expected: np.ndarray) -> float:
    # A few small logits of a classifier are no measure of scale.
    return float(
        np.sqrt(
            np.square(found - expected).mean()
            / max(1.0 if expected.shape[1] < 200 else 1e-12, np.square(expected).mean())
        )
    )


def _survival(kept: np.ndarray, tuning: np.ndarray) -> float | None:
    """How far the export's outputs lie along the way from the base's to the tuned model's."""
    if tuning.shape[1] > 1:  # Adding the same to every logit changes nothing.
        tuning = tuning - tuning.mean(axis=1, keepdims=True)
    if not (size := float(np.square(tuning).sum())):
        return None
    share = float((kept * tuning).sum()) / size
    if share < _WORRYING_SURVIVAL:
        notice(f"Only {max(share, 0):.0%} of the tuning survived the rounding. Use more bits, or export the adapter.")
    return share
