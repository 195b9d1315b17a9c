"""Times SmolVLM's vision tower beside transformers' own, and sets the planned peak beside the measured one on MLX.

python -m benchmarks.towers DATA_FOLDER [--only torch mlx memory]
"""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.markdown import table_header, table_row
from benchmarks.text_jobs import in_fresh_process, parse_arguments, print_memory, work_folder
from macft.adapters.adapter import Adapter
from macft.backends.choice import choose_device
from macft.data.images.reader import ImageReader
from macft.data.images.record import ImageRecord
from macft.models.base import open_model
from macft.recipe import Machine
from macft.runtime.image_features import ImageEncoder

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_ONE_TILE = 512
_IMAGES = 4

Encode = Callable[[ImageRecord], np.ndarray]


def _macft_encoder(backend: str) -> Encode:
    device = choose_device(Machine.model_validate({"backend": backend, "device": "cpu"}))
    return ImageEncoder(open_model(MODEL).weights(), Adapter(), device).get


def _transformers_encoder() -> Encode:
    import torch
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)

    @torch.no_grad()
    def encode(image: ImageRecord) -> np.ndarray:
        pixel_values = torch.from_numpy(image.pixel_inputs()["pixel_values"])
        (features,) = model.model.get_image_features(pixel_values, return_dict=True).pooler_output
        return features.numpy().reshape(image.token_count, 1, -1)

    return encode


def time_tower(backend: str | None, paths: list[Path]) -> tuple[float, np.ndarray]:
    """Returns the median CPU seconds for an image, and the features, from macft or with no backend transformers."""
    encode = _macft_encoder(backend) if backend else _transformers_encoder()
    reader = ImageReader(open_model(MODEL), _ONE_TILE)
    seconds = []
    features = []
    for path in paths:
        image = reader.read(path, path.parent)
        start = time.process_time()
        features.append(encode(image))
        seconds.append(time.process_time() - start)
    return float(np.median(seconds[1:])), np.stack(features)  # The first includes loading the tower.


def print_speed(backends: list[str], paths: list[Path]) -> None:
    reference_seconds, expected = in_fresh_process(time_tower, None, paths)
    print(table_header("Tower", "CPU seconds for a tile", "Largest error, over the largest feature"))
    print(table_row("transformers", f"{reference_seconds:.2f}", ""), flush=True)
    for backend in backends:
        seconds, features = in_fresh_process(time_tower, backend, paths)
        error = np.abs(features - expected).max() / np.abs(expected).max()
        print(table_row(f"macft on {backend}", f"{seconds:.2f}", f"{error:.0e}"), flush=True)


def main() -> None:
    arguments = parse_arguments(__doc__, ("torch", "mlx", "memory"))
    paths = sorted((arguments.data / "nlvr").resolve().rglob("*.png"))[:_IMAGES]
    with work_folder(arguments.runs) as folder:
        os.environ["MACFT_CACHE"] = str(folder / "cache")  # Stored features would spare the tower its work.
        backends = [part for part in arguments.only if part != "memory"]
        if backends:
            print_speed(backends, paths)
        if "memory" in arguments.only:
            rows = [{"image": str(path), "prompt": "What is this?", "completion": "Three boxes."} for path in paths]
            data = folder / "rows.jsonl"
            data.write_text("".join(json.dumps(row) + "\n" for row in rows))
            recipe = {"model": MODEL, "data.train": str(data), "data.valid": "none", "data.image_size": _ONE_TILE}
            recipe |= {"train.steps": 2, **arguments.settings}
            cases = {
                "A frozen tower": recipe | {"train.batch_size": 2},
                "`lora.vision`": recipe | {"train.batch_size": 1, "lora.vision": True},
            }
            print_memory(cases)


if __name__ == "__main__":
    main()
