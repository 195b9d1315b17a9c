"""Running an export in plain mlx-vlm, to check that it loads there and agrees.

Importing mlx-vlm replaces transformers' `AutoProcessor.from_pretrained`, so it gets a process of its own, which runs
this file as a program: FOLDER INPUTS.npz LOGITS.npy
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file


def mlx_vlm_logits(folder: Path, token_ids: list[int], pixel_inputs: dict[str, np.ndarray]) -> np.ndarray:
    """Returns the logits of a sequence with one image: (tokens, vocab_size). Raises `ValueError` if mlx-vlm fails."""
    with tempfile.TemporaryDirectory() as scratch:
        inputs_file = Path(scratch) / "inputs.safetensors"
        logits_file = Path(scratch) / "logits.npy"
        inputs = {name: np.ascontiguousarray(values) for name, values in pixel_inputs.items()}
        save_file(inputs | {"input_ids": np.array([token_ids], np.int32)}, inputs_file)
        # With -P, the modules beside this file do not take the place of libraries that have their names.
        command = [sys.executable, "-P", __file__, str(folder), str(inputs_file), str(logits_file)]
        process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if process.returncode:
            errors = [line for line in process.stderr.splitlines() if "Error" in line]
            raise ValueError(errors[-1] if errors else f"its process ended with status {process.returncode}")
        return np.load(logits_file)


def _main(folder: str, inputs_file: str, logits_file: str) -> None:
    import mlx.core as mx
    from mlx_vlm.utils import load_model

    model = load_model(Path(folder))
    model.set_dtype(mx.float32)
    model.eval()
    inputs = {name: mx.array(values) for name, values in load_file(inputs_file).items()}
    token_ids = inputs.pop("input_ids")
    if model.config.model_type == "gemma4":  # The other families find an image's tokens by their id.
        inputs["mm_token_type_ids"] = (token_ids == model.config.image_token_id).astype(mx.int32)
    output = model(token_ids, inputs.pop("pixel_values"), None, **inputs)
    np.save(logits_file, np.array(output.logits[0]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
