"""The main job on the simulated Mac, and the loss that each stock library then gets from its export.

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
from macft.models.base import open_model
from macft.models.weights.quantization import as_float32

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = ["quantize=4", "machine.dtype=float32", "train.steps=12", "train.batch_size=4", "train.learning_rate=1e-3"]
VALIDATION_ROWS = 16
Logits = Callable[[list[int]], np.ndarray]


def on_the_mac(python: str, folder: Path, *words: str) -> dict:
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent / "tests")}
    command = [python, "-m", "installs", "mac-compiled", *words, "--json"]
    return json.loads(subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def in_torch(model: torch.nn.Module) -> Logits:
    return lambda tokens: model(input_ids=torch.tensor([tokens])).logits[0].detach().numpy()


def in_peft(adapter: Path) -> Logits:
    """On the dequantized base, which is what the adapter was trained on."""
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    weights = open_model(MODEL).weights(4)
    for index, block in enumerate(weights.spec.blocks):
        for name, weight in weights.block(index):
            base.get_parameter(f"{block.prefix}.{name}").data = torch.from_numpy(as_float32(weight))
    return in_torch(peft.PeftModel.from_pretrained(base, adapter))


def in_mlx_lm(folder: Path) -> Logits:
    model, _ = mlx_lm.load(str(folder))
    return lambda tokens: np.array(model(mx.array([tokens]))[0].astype(mx.float32))


def in_llama_cpp(file: Path, tokenizer: transformers.PreTrainedTokenizerBase) -> Logits:
    def logits(tokens: list[int]) -> np.ndarray:
        its_tokens, values = llama_cpp_logits(file, tokenizer.decode(tokens))
        assert list(its_tokens) == tokens
        return values

    return logits


def loss(logits: Logits, examples: Examples) -> float:
    losses = []
    for index in range(len(examples)):
        (span,) = examples.spans(index)
        tokens, is_trained = examples.tokens[span].tolist(), examples.loss_mask[span]
        log_probabilities = log_softmax(logits(tokens[:-1]), axis=1)[np.arange(len(tokens) - 1), tokens[1:]]
        losses.extend(-log_probabilities[is_trained[1:]])
    return float(np.mean(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--python", default=sys.executable)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, data = Path(name), arguments.data.absolute()
        rows = (data / "valid.jsonl").read_text().splitlines(keepends=True)
        (folder / "valid.jsonl").write_text("".join(rows[:VALIDATION_ROWS]))
        recipe = [f"model={MODEL}", f"data.train={data / 'train.jsonl'}", "data.valid=valid.jsonl", "output=run"]
        result = on_the_mac(arguments.python, folder, "train", *recipe, *SETTINGS)
        assert "compile: true" in (folder / "run" / "recipe.yaml").read_text()
        for to in ("peft", "hf", "mlx", "gguf"):
            on_the_mac(arguments.python, folder, "export", "run", "--to", to, "--out", to)

        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "hf")
        libraries = {
            "peft, in PEFT": in_peft(folder / "peft"),
            "hf, in transformers": in_torch(transformers.AutoModelForCausalLM.from_pretrained(folder / "hf")),
            "mlx, in mlx-lm": in_mlx_lm(folder / "mlx"),
            "gguf, in llama.cpp": in_llama_cpp(folder / "gguf" / "model.gguf", tokenizer),
        }
        print(f"{'before training':22}{result['start']['valid_loss']:.5f}")
        print(f"{'the run':22}{result['metrics']['valid_loss']:.5f}")
        examples = Examples.load(folder / "run" / "valid.safetensors")
        for title, logits in libraries.items():
            print(f"{title:22}{loss(logits, examples):.5f}", flush=True)


if __name__ == "__main__":
    main()
