"""Loading an export again, and comparing it with its source on a few inputs."""

import math
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from macft.backends.choice import backend_module, is_installed
from macft.convert import gguf_check
from macft.convert.gguf_layout import GgufLayout
from macft.convert.gguf_pair import adapter_beside, has_own_adapter
from macft.convert.gguf_reading import GgufReader
from macft.convert.merging import has_classifier_class, untouched_parts
from macft.convert.mlx_adapter import UNUSED_HEAD
from macft.convert.mlx_model import mlx_lm_difference
from macft.convert.outputs import checking_device, outputs
from macft.convert.request import Request
from macft.convert.stops import stop_tokens
from macft.convert.weight_check import wrong_tensor, wrong_update
from macft.data.examples import Examples
from macft.errors import MacftError, first_line, listing
from macft.models.adapter import Adapter
from macft.models.identity import is_same_model
from macft.models.source import Source, open_source
from macft.models.tokenizer_loading import has_tokenizer
from macft.models.weights import Weights
from macft.notices import notice

_INPUTS, _INPUT_TOKENS = 3, 64
_SAMPLES = [
    "What is the capital of France? Answer in one word.",
    "def add(a, b):\n    return a + b  # 12 + 30 = 42",
    "Das Café öffnet um neun. 你好，世界。",
]
# Weights that are rounded as they should be can still be too coarse for a model. Past these errors, it is lost.
_TOLERANCES: dict[str | int, float] = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.15, 8: 0.2, 4: 0.8}
_TOLERANCES |= {6: 0.4, 5: 0.6, 3: 1.2, 2: 1.5}
_LIBRARY_TOLERANCE = 0.01  # mlx-lm rounds Gemma 3's embedding scale to bfloat16.
_LIBRARIES = {
    "peft": ("torch", "peft"),
    "hf": ("torch", "transformers"),
    "mlx": ("mlx", "mlx_lm"),
    "mlx-adapter": ("mlx", "mlx_lm"),
}
# A library loads the whole model at once, which for a larger one would need more memory than training did.
_MOST_PARAMETERS_FOR_LIBRARY = 600_000_000
_WORRYING_SURVIVAL = 0.8
_FAILED = "The export failed its check, and was not kept"


def verify(request: Request, to: str, folder: Path, gguf_name: str) -> dict[str, Any]:
    source, is_adapter = request.source, to in ("peft", "mlx-adapter", "gguf-adapter")
    sequences, is_beside = _inputs(source), to == "gguf" and request.quantize == 4
    if to == "gguf-adapter":
        exported = request.base, _checked_gguf_adapter(request, folder / gguf_name)
    else:
        exported = _checked_gguf(request, folder / gguf_name) if to == "gguf" else _checked(request, to, folder)
    rounding = 8 if is_beside and request.keeps_codes else request.quantize  # Then only the tables are rounded.
    tolerance = _TOLERANCES["float32" if is_adapter else rounding or request.dtype]
    check: dict[str, Any] = {"passed": True, "max_gap": None, "relative_gap": None, "tolerance": tolerance}
    check |= {"inputs": len(sequences), "tuning_survived": None}
    is_merged = source.adapter.scales and not is_adapter and not is_beside
    check["merged_into"] = request.merge_into if source.bits and is_merged else None
    if not (device := checking_device(request.base, to)):
        reason = "Its outputs: running it needs mlx or torch installed. Each tensor was checked"
        return check | {"inputs": 0, "library": None, "library_gap": None, "not_checked": [reason]}
    expected = outputs(request.base, source.adapter, sequences, device, checks=True)
    found = outputs(*exported, sequences, device)
    gap = _relative_gap(found, expected)
    if not gap <= tolerance:
        raise MacftError(f"{_FAILED}: its outputs are {gap:.1%} off, and {tolerance:.1%} is allowed.")

    check |= {"max_gap": float(np.abs(found - expected).max()), "relative_gap": gap}
    if source.adapter.changes_blocks and not is_adapter and (request.quantize or request.dtype != "float32"):
        base = request.base
        if request.merge_into == "original" and source.bits and request.quantize == source.bits:
            # The adapter learned to offset this very rounding, which would pass for lost tuning beside the originals.
            base = source.model.weights(source.bits)
            expected = outputs(base, source.adapter, sequences, device)
        untuned = outputs(base, source.adapter.without_lora(), sequences, device)
        check["tuning_survived"] = _survival(found - untuned, expected - untuned)
    return check | _library_check(request, to, folder, sequences, found)


def _checked(request: Request, to: str, folder: Path) -> tuple[Weights, Adapter]:
    source = request.source
    is_adapter = to in ("peft", "mlx-adapter")
    reopened = open_source(str(folder), source.model.name if is_adapter else None, compares_base=False)
    model = reopened.model
    # mlx-lm holds some text models only as part of another, where they have other names.
    as_source = replace(request.base.architecture, stored=model.architecture.stored, tied=model.architecture.tied)
    weights = Weights(model.files, as_source) if to == "mlx" else model.weights()
    if has_tokenizer(source.model.tokenizer_folder):
        if model.tokenizer.encode(_SAMPLES) != source.model.tokenizer.encode(_SAMPLES):
            raise MacftError(f"{_FAILED}: its tokenizer gives other tokens.")
        if source.has_lm_head and not is_adapter and model.tokenizer.model_stops != set(stop_tokens(source)):
            raise MacftError(f"{_FAILED}: it would stop at other tokens.")
    if not is_same_model(model.architecture, source.model.architecture):
        raise MacftError(f"{_FAILED}: its config describes another model.")
    if is_adapter:
        _refuse(wrong_update(source.adapter, reopened.adapter))
    else:
        _refuse(wrong_tensor(request, to, lambda name: weights.weight(name) if name in weights else None))
    for name in untouched_parts(request) if to == "hf" else ():
        _refuse(None if name in weights and weights.stored[name].shape == request.base.stored[name].shape else name)
    return weights, reopened.adapter


def _checked_gguf(request: Request, path: Path) -> tuple[Weights, Adapter]:
    file, adapter = GgufReader(path, request.base.architecture), Adapter()
    if wrong := gguf_check.wrong_settings(file, request.base.architecture):
        raise MacftError(f"{_FAILED}: its header has the wrong {listing(wrong)}.")
    if request.quantize == 4 and request.source.adapter.scales:
        modelfile, line = path.parent / "Modelfile", f"ADAPTER ./{adapter_beside(path).name}"
        if not has_own_adapter(path) or (modelfile.exists() and line not in modelfile.read_text("utf-8").split("\n")):
            raise MacftError(f"{_FAILED}: its base or its Modelfile does not name its adapter.")
        request, adapter = request.unmerged, _checked_gguf_adapter(request, adapter_beside(path))
    _refuse(gguf_check.wrong_tensor(file, request))
    return file.as_weights(request.base), adapter


def _checked_gguf_adapter(request: Request, path: Path) -> Adapter:
    architecture, source = request.base.architecture, request.source.adapter
    file, kind = GgufReader(path, architecture), GgufLayout(architecture).family.name
    wanted = {"general.architecture": kind, "general.type": "adapter", "adapter.type": "lora"}
    if wrong := [key for key, value in wanted.items() if file.settings.get(key) != value]:
        raise MacftError(f"{_FAILED}: its adapter's header has the wrong {listing(wrong)}.")
    adapter = gguf_check.read_adapter(file, architecture, source)
    _refuse(wrong_update(source, adapter) or min(file.unread, default=None))
    return adapter


def _refuse(tensor: str | None) -> None:
    if tensor:
        raise MacftError(f"{_FAILED}: {tensor} is not what the source's values round to.")


def _library_check(
    request: Request, to: str, folder: Path, sequences: list[np.ndarray], found: np.ndarray
) -> dict[str, Any]:
    """The same files, in the library that they are for."""
    source, architecture = request.source, request.source.model.architecture
    backend, package = _LIBRARIES.get(to, ("", "llama.cpp"))
    name = package.replace("_", "-")
    difference = mlx_lm_difference(architecture) if backend == "mlx" else None
    obstacles = [
        (not backend, "macft read the file back with the gguf library, and did not run it or its tokenizer there"),
        (not (backend and is_installed(backend) and find_spec(package)), f"it needs {name} and {backend} installed"),
        (
            sum(math.prod(w.shape) for w in request.base.stored.values()) > _MOST_PARAMETERS_FOR_LIBRARY,
            "it would load the whole model into memory",
        ),
        (to == "peft" and architecture.stored_bits, "its base is stored quantized; export the base to hf first"),
        (to == "peft" and request.base.is_mlx, "its base is mlx-lm's; export the base to hf first"),
        (source.about.labels and not has_classifier_class(architecture), "transformers has no classifier class for it"),
        (
            architecture.model_type == "gemma3n" and backend == "torch" and not find_spec("timm"),
            "its vision part needs timm",
        ),
        (request.base.is_mlx and to == "hf" and architecture.mlx_layout.is_wrapped, "it has only its text part"),
        (to == "mlx-adapter" and request.base.architecture.tied != architecture.tied, UNUSED_HEAD),
        (not source.has_lm_head and not source.about.labels, "this encoder has no head"),
        (difference and difference[1] < _INPUT_TOKENS, difference and difference[0]),
    ]
    if reason := next((reason for applies, reason in obstacles if applies), None):
        return {"library": None, "library_gap": None, "not_checked": [f"Loading in {name}: {reason}"]}
    base, adapter = (folder, None) if to in ("hf", "mlx") else (source.model.weights().folder, folder)
    try:
        theirs = backend_module(backend, "stock").outputs(
            base, adapter, source.about.labels, sequences, architecture.vocab_size
        )
    except (ValueError, TypeError, KeyError) as error:
        raise MacftError(f"{_FAILED}: {name} cannot load it ({first_line(error)[:150]}).") from error
    if theirs is None:
        reason = f"Loading in {name}: it cannot read the base as it is stored; export the base to mlx first"
        return {"library": None, "library_gap": None, "not_checked": [reason]}
    gap = _relative_gap(theirs, found)
    if not gap <= _LIBRARY_TOLERANCE:
        raise MacftError(f"{_FAILED}: in {name}, its outputs are {gap:.1%} off.")
    return {"library": name, "library_gap": gap, "not_checked": []}


def _inputs(source: Source) -> list[np.ndarray]:
    """Held-out rows where there are some, since the tuning shows most on them."""
    architecture = source.model.architecture
    length = min(_INPUT_TOKENS, architecture.context)
    if source.held_out:
        examples = Examples.load(source.held_out)
        return [examples.sequences(index)[0][-length:] for index in range(min(len(examples), _INPUTS))]
    if not has_tokenizer(source.model.tokenizer_folder):
        return list(np.random.default_rng(0).integers(3, architecture.vocab_size, (_INPUTS, min(length, 24))))
    tokenizer = source.model.tokenizer
    return [np.array((tokenizer.frame[0] + ids)[:length]) for ids in tokenizer.encode(_SAMPLES)]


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
