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


def llama_cpp_image_answer(file: Path, image: Path, question: str, max_tokens: int) -> str:
    """Returns the greedy answer of a model that has its projector beside it, with the chat template in its file."""
    projector = file.with_name(f"mmproj-{file.name}")
    command = ["llama-mtmd-cli", "-m", file, "--mmproj", projector, "--jinja", "--image", image, "-p", question]
    options = ["-n", str(max_tokens), "--temp", "0", "-c", "1024", "-t", "1", "--no-warmup"]
    # On a busy machine, the program sometimes ends with nothing printed. An answer that is empty is so every time.
    for _ in range(4):
        process = subprocess.run([*command, *options], capture_output=True, text=True, errors="replace", check=False)
        assert process.returncode == 0, process.stderr[-1500:]
        if process.stdout.strip():
            break
    return process.stdout.strip()
