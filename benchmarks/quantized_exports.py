"""Tunes a model at 4 bits, writes it as one 4-bit model in each way, and scores those in mlx-lm and in llama.cpp.

python -m benchmarks.quantized_exports DATA_FOLDER --out FOLDER [--runs NAME ...] [--ways NAME ...] [key=value ...]

`--out` keeps the runs, the models and each result, and nothing that is there is measured again. llama.cpp's programs
must be on the PATH.
"""

import argparse
import csv
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

import macft
from benchmarks.libllama import LlamaCppModel
from benchmarks.markdown import table_header, table_row
from benchmarks.random_model import TOKENIZER
from macft.adapters.adapter import Adapter
from macft.adapters.source import Source, open_source
from macft.backends.choice import choose_device
from macft.convert.calibration.examples import CalibrationData, calibration_data
from macft.convert.formats.registry import format_named
from macft.convert.quantizing.calibrate import calibrated
from macft.convert.request import ExportOptions
from macft.convert.verification.outputs import model_outputs
from macft.data.examples import ExampleBuilder, Examples
from macft.inference.loading import load_engine
from macft.models.hub import locate
from macft.recipe import Machine
from macft.recipe_files import load_recipe
from macft.tasks.common.loss_positions import completion_tokens
from macft.tasks.sft import Supervised

_DATA_SETS = {"wikisql": "wikisql", "alpaca_style": "alpaca_style/instruction-data.json"}
_RUNS = [f"{data_set}-{base}" for data_set in _DATA_SETS for base in ("original", "stored")]
_TRAINING_STEPS = 30
_SCORED_TOKENS = 5000
_OTHER_TEXTS = 16
_IMPORTANCE_TOKENS = 4096


class Scores(NamedTuple):
    losses: np.ndarray
    """(examples,): the summed loss of each validation row."""
    other_log_probs: np.ndarray
    """(positions, vocab_size), on text of another kind."""


@dataclass
class TunedRun:
    """One run, and what its exports are compared with."""

    folder: Path
    data: Path
    machine: Machine

    @cached_property
    def source(self) -> Source:
        return open_source(str(self.folder))

    @cached_property
    def calibration(self) -> CalibrationData:
        return calibration_data(self.source, self.machine, None, {})

    @cached_property
    def validation(self) -> Examples:
        assert self.source.validation_examples_file
        return Examples.load(self.source.validation_examples_file).within(_SCORED_TOKENS)

    @cached_property
    def other_text(self) -> Examples:
        """Movie reviews, which are unlike both the training rows and macft's general text."""
        with (self.data / "movie_sentiment" / "dev.tsv").open(encoding="utf-8") as file:
            _, *rows = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        texts = [max(row, key=len).strip() for row in rows[:_OTHER_TEXTS]]
        builder = ExampleBuilder()
        for number, token_ids in enumerate(self.source.model.tokenizer.encode(texts)):
            builder.add(number, completion_tokens(token_ids[:64], prompt_length=1))
        return builder.build()

    @cached_property
    def references(self) -> dict[str, np.ndarray]:
        """The base's and the run's losses in macft, and the run's log-probabilities on the other text."""
        path = self.folder.with_suffix(".npz")
        if not path.exists():
            source = self.source
            with closing(load_engine(source, self.machine)) as engine:
                run_losses = -engine.results(Supervised(), self.validation)[:, 0]
                engine.use_adapter(Adapter())
                base_losses = -engine.results(Supervised(), self.validation)[:, 0]
            inputs = [self.other_text.sequences(index)[0][:-1] for index in range(len(self.other_text))]
            logits = model_outputs(
                source.model.weights(source.bits), source.adapter, inputs, choose_device(self.machine)
            )
            np.savez(path, run=run_losses, base=base_losses, other_log_probs=log_softmax(logits, axis=1))
        return dict(np.load(path))

    def exported(self, to: str) -> Path:
        """Returns an export with no quantization, which the other programs start from."""
        out = self.folder.with_name(f"{self.folder.name}.{to}-export")
        if not out.exists():
            macft.export(self.folder, to=to, out=out, overrides={"machine.backend": self.machine.backend})
        return out


# The ways of writing a 4-bit model. Each fills a folder.


def write_with_macft(run: TunedRun, folder: Path, to: str, calibrates: bool) -> None:
    """Does what `macft export --quantize 4` does, without the check, which the other programs do not have."""
    export_format = format_named(to)
    request = export_format.make_request(run.source, ExportOptions(folder, "4", "auto", "auto", overwrite=False))
    request = replace(request, machine=run.machine, calibration=run.calibration)
    with calibrated(request, export_format.grids(request) if calibrates else {}, folder) as request:
        export_format.write(request, folder)


def write_with_fuse(run: TunedRun, folder: Path) -> None:
    """Merges into the weights that the adapter names, and quantizes those that were not quantized already."""
    base = run.source.model.files.folder
    fuse = ["-m", "mlx_lm", "fuse", "--model", base, "--adapter-path", run.exported("mlx-adapter")]
    folder.rmdir()
    if run.source.model.spec.stored_bits:
        run_mlx(*fuse, "--save-path", folder)
        return
    with tempfile.TemporaryDirectory() as fused:
        run_mlx(*fuse, "--save-path", fused)
        run_mlx("-m", "mlx_lm", "convert", "--hf-path", fused, "--mlx-path", folder, "--quantize")


def write_with_dwq(run: TunedRun, folder: Path) -> None:
    """Tunes the fused model's scales against the exact tuned model, on macft's calibration rows."""
    assert run.calibration.training
    with tempfile.TemporaryDirectory() as scratch:
        fused = Path(scratch, "fused")
        fused.mkdir()
        write_with_fuse(run, fused)
        rows = Path(scratch, "rows.safetensors")
        run.calibration.training.save(rows)
        run_mlx("-m", "benchmarks.peers.mlx_lm_quantized", "dwq", run.exported("mlx"), fused, rows, folder)


def write_with_llama_quantize(run: TunedRun, folder: Path) -> None:
    """Quantizes the exact merged model to Q4_K_M, with an importance matrix from macft's calibration rows."""
    assert run.calibration.training
    exact = run.exported("gguf") / "model.gguf"
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "rows.txt")
        text.write_text(
            run.source.model.tokenizer.decode(run.calibration.training.tokens[:_IMPORTANCE_TOKENS].tolist())
        )
        importance = Path(scratch, "importance.gguf")
        measure = ["llama-imatrix", "-m", exact, "-f", text, "-o", importance, "--parse-special", "--no-ppl", "-t", "1"]
        quantize = ["llama-quantize", "--imatrix", importance, exact, folder / "model.gguf", "Q4_K_M", "1"]
        for command in (measure, quantize):
            subprocess.run(list(map(str, command)), check=True, capture_output=True)


def run_mlx(*arguments: str | Path) -> None:
    """Runs Python in a process of its own, with OpenBLAS on Linux, where MLX's own BLAS is very slow."""
    preload = {"LD_PRELOAD": "libopenblas.so.0"} if sys.platform == "linux" else {}
    subprocess.run([sys.executable, *arguments], env=os.environ | preload, check=True, stdout=sys.stderr)


# Scoring


def score_in_mlx_lm(run: TunedRun, folder: Path) -> Scores:
    with tempfile.TemporaryDirectory() as scratch:
        validation, other_text, out = (Path(scratch, name) for name in ("valid", "other", "scores.npz"))
        run.validation.save(validation)
        run.other_text.save(other_text)
        run_mlx("-m", "benchmarks.peers.mlx_lm_quantized", "score", folder, validation, other_text, out)
        return Scores(**np.load(out))


def score_in_llama_cpp(run: TunedRun, folder: Path) -> Scores:
    (file,) = folder.glob("*.gguf")
    model = LlamaCppModel(file, run.source.model.spec.vocab_size)

    def log_probs(examples: Examples, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns an example's targets, and the log-probabilities of all tokens at their positions."""
        (span,) = examples.spans(index)
        token_ids = examples.tokens[span]
        loss_mask = examples.loss_mask[span][1:]
        logits = model.logits(token_ids[:-1].tolist(), loss_mask.tolist())
        return token_ids[1:][loss_mask], log_softmax(logits, axis=1)

    losses = []
    with closing(model):
        for index in range(len(run.validation)):
            targets, values = log_probs(run.validation, index)
            losses.append(-values[np.arange(len(targets)), targets].sum())
        other = [log_probs(run.other_text, index)[1] for index in range(len(run.other_text))]
    return Scores(np.array(losses), np.concatenate(other))


class Way(NamedTuple):
    title: str
    write: Callable[[TunedRun, Path], None]
    score: Callable[[TunedRun, Path], Scores]
    starts_from: tuple[str, ...] = ()
    """The exports that it needs, which are not timed."""


WAYS = {
    "mlx": Way("macft, `mlx`", partial(write_with_macft, to="mlx", calibrates=True), score_in_mlx_lm),
    "mlx-plain": Way("Plain rounding, `mlx`", partial(write_with_macft, to="mlx", calibrates=False), score_in_mlx_lm),
    "fuse": Way("`mlx_lm.fuse`", write_with_fuse, score_in_mlx_lm, ("mlx-adapter",)),
    "dwq": Way("`mlx_lm.fuse`, then DWQ", write_with_dwq, score_in_mlx_lm, ("mlx-adapter", "mlx")),
    "gguf": Way("macft, `gguf`", partial(write_with_macft, to="gguf", calibrates=True), score_in_llama_cpp),
    "gguf-plain": Way(
        "Plain rounding, Q4_1", partial(write_with_macft, to="gguf", calibrates=False), score_in_llama_cpp
    ),
    "q4_k_m": Way("`llama-quantize`, Q4_K_M", write_with_llama_quantize, score_in_llama_cpp, ("gguf",)),
}


def processor_seconds() -> float:
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measure(run: TunedRun, way: Way, folder: Path) -> dict[str, float]:
    """Writes the model and scores it. The standard error of the share kept is over the validation rows."""
    written = folder / "written.json"
    if not written.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for to in way.starts_from:
            run.exported(to)
        started_at = processor_seconds()
        way.write(run, folder)
        written.write_text(json.dumps({"seconds": processor_seconds() - started_at}))

    scores = way.score(run, folder)
    references = run.references
    gains = references["base"] - references["run"]
    kept_gains = references["base"] - scores.losses
    kept = kept_gains.sum() / gains.sum()
    tuned = references["other_log_probs"]
    return json.loads(written.read_text()) | {
        "bytes": sum(path.stat().st_size for path in folder.iterdir() if path.suffix in (".gguf", ".safetensors")),
        "loss": float(scores.losses.sum() / run.validation.loss_mask.sum()),
        "kept": float(kept),
        "kept_error": float(np.linalg.norm(kept_gains - kept * gains) / gains.sum()),
        "other_kl": float((np.exp(tuned) * (tuned - scores.other_log_probs)).sum(axis=1).mean()),
    }


def ensure_run(name: str, data: Path, out: Path, overrides: list[str]) -> TunedRun:
    """Trains the run if it is not there. A `stored` base is at 4 bits, as `mlx_lm.convert` writes it."""
    data_set, base = name.split("-")
    model = TOKENIZER if base == "original" else out / "base-4bit"
    if isinstance(model, Path) and not model.exists():
        run_mlx("-m", "mlx_lm", "convert", "--hf-path", locate(TOKENIZER).folder, "--mlx-path", model, "--quantize")
    settings = {
        "model": model,
        "quantize": 4,
        "data.train": data / _DATA_SETS[data_set],
        "train.steps": _TRAINING_STEPS,
    }
    recipe = load_recipe(settings | {"output": out / name}, overrides)
    if not (out / name / "adapter").exists():
        macft.train(recipe)
    return TunedRun(out / name, data, recipe.machine)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--runs", nargs="+", choices=_RUNS, default=_RUNS)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    overrides = [word for word in sys.argv[1:] if "=" in word and not word.startswith("-")]
    arguments = parser.parse_args([word for word in sys.argv[1:] if word not in overrides])
    arguments.out.mkdir(parents=True, exist_ok=True)

    print(table_header("Run", "Written by", "MiB", "CPU seconds", "Loss", "Tuning kept", "KL on other text"))
    for name in arguments.runs:
        run = ensure_run(name, arguments.data, arguments.out, overrides)
        base_loss, run_loss = (run.references[key].sum() / run.validation.loss_mask.sum() for key in ("base", "run"))
        print(table_row(name, "Not merged", "", "", f"{base_loss:.3f} to {run_loss:.3f}", "", ""), flush=True)
        for key in arguments.ways:
            result_path = arguments.out / f"{name}.{key}.json"
            if not result_path.exists():
                result_path.write_text(json.dumps(measure(run, WAYS[key], arguments.out / f"{name}.{key}")))
            result = json.loads(result_path.read_text())
            size = f"{result['bytes'] / 2**20:.1f}"
            kept = f"{result['kept']:.1%} ± {result['kept_error']:.1%}"
            figures = [f"{result['seconds']:.0f}", f"{result['loss']:.3f}", kept, f"{result['other_kl']:.4f}"]
            print(table_row("", WAYS[key].title, size, *figures), flush=True)


if __name__ == "__main__":
    main()
