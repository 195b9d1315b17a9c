"""Runs a GGUF file in llama.cpp, which must be on the PATH."""

import subprocess
from pathlib import Path

import gguf
import numpy as np


def llama_cpp_logits(file: Path, text: str, *options: str | Path) -> tuple[list[int], np.ndarray]:
    """Returns llama.cpp's tokens for a text, and the logits after each: (tokens, vocab_size)."""
    results = file.with_name("results.bin")
    command = ["llama-results", "-m", file, "-p", text, "--no-escape", "-o", results, "-c", "256", "-t", "1", *options]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert process.returncode == 0, process.stderr[-1500:]
    tokens, logits = (np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors)
    results.unlink()
    return tokens.tolist(), logits.reshape(len(tokens), -1)
