"""Trains on the simulated Mac, and prints the loss that each library then gets from the export in its format.

    python -m benchmarks.simulated_mac_job DATA --python PYTHON

DATA has train.jsonl and valid.jsonl, with rows of plain text. PYTHON is of an environment from `.ci/install-wheel`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import peft
import torch
import transformers
from scipy.special import log_softmax

from benchmarks.llama_cpp import llama_cpp_logits
from macft.data.examples import Examples
from macft.json_types import JsonObject
from macft.models.base import open_model
from macft.models.weights.quantization import as_float32

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = ["quantize=4", "machine.dtype=float32", "train.steps=12", "train.batch_size=4", "train.learning_rate=1e-3"]
VALIDATION_ROWS = 16

Forward = Callable[[list[int]], np.ndarray]
"""Takes one sequence's tokens, and returns the logits after each: (tokens, vocab_size)."""


def run_on_simulated_mac(python: str, folder: Path, *arguments: str) -> JsonObject:
    """Runs a macft command in `folder`, and returns what it prints with `--json`."""
    tests = Path(__file__).parent.parent / "tests"
    environment = os.environ | {"PYTHONPATH": str(tests)}
    command = [python, "-m", "installs", "mac-compiled", *arguments, "--json"]
    process = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(process.stdout)


def torch_forward(model: torch.nn.Module) -> Forward:
    def forward(tokens: list[int]) -> np.ndarray:
        logits = model(input_ids=torch.tensor([tokens])).logits
        return logits[0].detach().numpy()

    return forward


def peft_forward(adapter: Path) -> Forward:
    """Loads the adapter onto the dequantized base, which is what it was trained on."""
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    weights = open_model(MODEL).weights(4)
    for index, block in enumerate(weights.spec.blocks):
        for name, weight in weights.block(index):
            parameter = base.get_parameter(f"{block.prefix}.{name}")
            parameter.data = torch.from_numpy(as_float32(weight))
    return torch_forward(peft.PeftModel.from_pretrained(base, adapter))


def mlx_lm_forward(folder: Path) -> Forward:
    model, _ = mlx_lm.load(str(folder))

    def forward(tokens: list[int]) -> np.ndarray:
        logits = model(mx.array([tokens]))
        return np.array(logits[0].astype(mx.float32))

    return forward


def llama_cpp_forward(file: Path, tokenizer: transformers.PreTrainedTokenizerBase) -> Forward:
    def forward(tokens: list[int]) -> np.ndarray:
        llama_cpp_tokens, logits = llama_cpp_logits(file, tokenizer.decode(tokens))
        assert llama_cpp_tokens == tokens
        return logits

    return forward


def mean_loss(forward: Forward, examples: Examples) -> float:
    """Returns the mean loss for a token."""
    losses = []
    for index in range(len(examples)):
        (span,) = examples.spans(index)
        tokens = examples.tokens[span].tolist()
        targets = tokens[1:]
        loss_mask = examples.loss_mask[span][1:]
        log_probs = log_softmax(forward(tokens[:-1]), axis=1)
        target_log_probs = log_probs[np.arange(len(targets)), targets]
        losses.extend(-target_log_probs[loss_mask])
    return float(np.mean(losses))


def train_and_export(python: str, data: Path, folder: Path) -> JsonObject:
    """Trains into `folder`/run, exports into a folder named for each format, and returns the training's result."""
    rows = (data / "valid.jsonl").read_text().splitlines(keepends=True)
    (folder / "valid.jsonl").write_text("".join(rows[:VALIDATION_ROWS]))
    recipe = [f"model={MODEL}", f"data.train={data / 'train.jsonl'}", "data.valid=valid.jsonl", "output=run"]
    result = run_on_simulated_mac(python, folder, "train", *recipe, *SETTINGS)
    assert "compile: true" in (folder / "run" / "recipe.yaml").read_text()
    for export_format in ("peft", "hf", "mlx", "gguf"):
        run_on_simulated_mac(python, folder, "export", "run", "--to", export_format, "--out", export_format)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--python", default=sys.executable)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        result = train_and_export(arguments.python, arguments.data.absolute(), folder)

        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "hf")
        forwards = {
            "peft, in PEFT": peft_forward(folder / "peft"),
            "hf, in transformers": torch_forward(transformers.AutoModelForCausalLM.from_pretrained(folder / "hf")),
            "mlx, in mlx-lm": mlx_lm_forward(folder / "mlx"),
            "gguf, in llama.cpp": llama_cpp_forward(folder / "gguf" / "model.gguf", tokenizer),
        }
        print(f"{'before training':22}{result['start']['valid_loss']:.5f}")
        print(f"{'the run':22}{result['metrics']['valid_loss']:.5f}")
        examples = Examples.load(folder / "run" / "valid.safetensors")
        for title, forward in forwards.items():
            print(f"{title:22}{mean_loss(forward, examples):.5f}", flush=True)


if __name__ == "__main__":
    main()
