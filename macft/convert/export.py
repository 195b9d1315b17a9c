"""Exporting: choose, write beside the target, check, and only then put it in place."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from macft.convert import hf, mlx_adapter, mlx_model, peft
from macft.convert.gguf_file import GgufFile
from macft.convert.gguf_pair import ADAPTER_NAME, MODEL_NAME
from macft.convert.request import Request
from macft.errors import MacftError, listing, require_utf8, suggestion
from macft.files import require_space
from macft.models.quantization import BITS
from macft.models.source import Source
from macft.models.tensor_files import FLOATS
from macft.notices import notice, say
from macft.ownership.outputs import OutputFolder

FORMATS = ("peft", "mlx-adapter", "gguf-adapter", "hf", "mlx", "gguf")
_ADAPTERS = FORMATS[:3]
_BITS: dict[str, dict[str, int | None]] = {
    "mlx": {str(bits): bits for bits in BITS},
    "gguf": {"4": 4, "q4_1": 4, "8": 8, "q8_0": 8, "f16": None},
}
_FLOAT32_BELOW_PARAMETERS = 500_000_000


def export_source(
    source: Source, to: str, out: Path, *, quantize: int | str | None, dtype: str, merge_into: str, overwrite: bool
) -> dict[str, Any]:
    """Returns the check."""
    from macft.convert import gguf_adapter, gguf_model  # With the next, slow to import.
    from macft.convert.verification import verify

    to = to.lower()
    request = _request(source, to, str(quantize or "none").lower(), dtype.lower(), merge_into.lower())
    is_file = to.startswith("gguf") and out.suffix.lower() == ".gguf"
    name = out.name if is_file else MODEL_NAME if to == "gguf" else ADAPTER_NAME
    inputs = [path for path in (source.model.files.folder, source.folder, source.run) if path] + source.files
    output: GgufFile | OutputFolder = OutputFolder(out, overwrite, [*inputs, Path.cwd()])
    if is_file:
        has_adapter = request.quantize == 4 and bool(source.adapter.scales)
        output = GgufFile(out, overwrite, inputs, has_modelfile=to == "gguf", has_adapter=has_adapter)
    output.check()
    require_utf8(out, "--out")
    if to not in _ADAPTERS:
        width = (
            (request.quantize + (1 if to == "gguf" else 0.5)) / 8
            if request.quantize
            else FLOATS[request.dtype].itemsize
        )
        require_space([(out, int(source.model.architecture.parameters * width * (1 + (to == "gguf"))), "the export")])
    writers: dict[str, Callable[[Request, Path], None]] = {
        "peft": peft.write,
        "mlx-adapter": mlx_adapter.write,
        "hf": hf.write,
        "mlx": mlx_model.write,
        "gguf": lambda request, folder: gguf_model.write(request, folder, name),
        "gguf-adapter": lambda request, folder: gguf_adapter.write(request, folder, name),
    }
    with output.staged() as draft:
        writers[to](request, draft)
        say("Written. Loading it again to check it.")
        return verify(request, to, draft, name)


def _request(source: Source, to: str, quantize: str, dtype: str, merge_into: str) -> Request:
    architecture = source.model.architecture
    if to not in FORMATS:
        raise MacftError(f"There is no format {to}. There are {listing(FORMATS)}.{suggestion(to, FORMATS)}")
    offered = _BITS.get(to, {}) | {"none": None}
    if quantize not in offered:
        raise MacftError(f"--quantize cannot be {quantize} for {to}. It takes {listing(offered)}.")
    if dtype not in ("auto", *FLOATS) or merge_into not in ("auto", "dequantized", "original"):
        raise MacftError(f"--dtype takes {listing(FLOATS)}, and --merge-into takes dequantized or original.")
    bits = offered[quantize]
    if to.startswith("gguf") and not source.has_lm_head:
        raise MacftError("GGUF is written for language models, and not for classifiers or encoders.")
    if source.adapter.is_dora and (to == "gguf-adapter" or (to, bits) == ("gguf", 4)):
        raise MacftError("llama.cpp has no DoRA, so it must be merged. Use --to gguf, alone or with --quantize 8.")
    if source.model.tables and to == "gguf-adapter":
        raise MacftError("This adapter changes the embedding or the head, which a GGUF base holds. Use --to gguf.")
    if to in _ADAPTERS:
        if source.adapter.whole or not (source.adapter.scales or source.model.tables):
            raise MacftError(
                f"This is a {'fully tuned' if source.is_tuned else 'plain'} model, with no adapter to write as {to}. "
                "Whole models go to hf, mlx or gguf."
            )
        if source.bits and not architecture.stored_bits:
            notice(
                f"This adapter was trained on {source.bits}-bit weights. Its outputs differ a little on the originals."
            )
        return Request(source, None, "float32", "original")

    if to == "gguf" and bits == 4:
        return _unmerged_request(source, merge_into)
    if to == "gguf":
        dtype = "float16"
    elif dtype == "auto":
        is_small = architecture.parameters < _FLOAT32_BELOW_PARAMETERS and source.is_tuned and not bits
        dtype = "float32" if is_small or architecture.stored_dtype not in FLOATS else architecture.stored_dtype
    return Request(source, bits, dtype, _base_to_merge_into(source, to, bits, merge_into))


def _unmerged_request(source: Source, merge_into: str) -> Request:
    """Rounding to 4 bits after a merge would take much of the tuning away, so the adapter goes beside the base."""
    request = Request(source, 4, "float16", "dequantized")
    if merge_into == "original" and source.bits:
        raise MacftError("--merge-into does not apply: a 4-bit GGUF export has its adapter beside it, unmerged.")
    if request.keeps_codes:
        return request
    if source.adapter.scales:
        trained_on = f"{source.bits}-bit" if source.bits else "unquantized"
        notice(f"This adapter was trained on {trained_on} weights. Its outputs differ on a base rounded to 4 bits.")
    return Request(source, 4, "float16", "original")


def _base_to_merge_into(source: Source, to: str, bits: int | None, asked: str) -> str:
    if not source.bits:
        return "original"
    has_original = not source.model.architecture.stored_bits
    if asked == "original" and not has_original:
        raise MacftError("This adapter's base is stored quantized. Name the original weights with --base MODEL.")
    if asked == "auto":
        # Dequantized weights lie on the grid that they would be rounded to again, which takes a small update away.
        asked = "original" if has_original and to == "mlx" and bits == source.bits else "dequantized"
    if source.adapter.scales:
        trained_on = ", which the adapter was trained on" if asked == "dequantized" else ""
        say(f"Merging into the {asked} weights{trained_on} (--merge-into).")
    return asked
