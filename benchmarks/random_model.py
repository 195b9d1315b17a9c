"""Writes a model with random weights from a config.json, as float16 shards, or at 4 bits as mlx-lm stores them.

python -m benchmarks.random_model CONFIG_FOLDER OUT [--packed] [--tokenizer MODEL]
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from macft.models.hub import locate
from macft.models.portable_configs import config_for_mlx
from macft.models.spec import ModelSpec, spec_from_config
from macft.models.weights.quantization import GROUP_SIZE, Quantized
from macft.models.weights.store import Weights
from macft.models.weights.tensor_files import ComputedTensor, write_shards

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_random_model(config: dict[str, Any], out: Path, tokenizer: str = TOKENIZER, packed: bool = False) -> Path:
    out.mkdir(parents=True, exist_ok=True)
    config = {key: value for key, value in config.items() if key not in ("quantization_config", "auto_map")}
    spec = spec_from_config(config)
    if packed:
        config = config_for_mlx(spec) | {"quantization": {"group_size": GROUP_SIZE, "bits": 4}}
    (out / "config.json").write_text(json.dumps(config | {"dtype": "float16", "torch_dtype": "float16"}))
    tensors = _tensors(spec)
    if packed:
        write_shards(out, _packed(Weights.from_tensors("random", spec, tensors)), "mlx")
    else:
        write_shards(out, ((name, tensor.read()) for name, tensor in tensors.items()), "pt")
    _write_tokenizer(locate(tokenizer).folder, out, spec.vocab_size)
    return out


def _tensors(spec: ModelSpec) -> dict[str, ComputedTensor]:
    """Of the text model, as transformers has them in memory, except for experts that are published one by one."""
    import torch
    from transformers import AutoModel

    with torch.device("meta"):
        model = AutoModel.from_config(spec.config)
    shapes = {f"{spec.root}.{name}": tuple(value.shape) for name, value in model.state_dict().items()}
    if not spec.tie_word_embeddings and not spec.family.is_encoder:
        shapes["lm_head.weight"] = spec.vocab_size, spec.hidden_size
    if spec.model_type == "qwen3_moe":  # mlx-lm reads them in no other form.
        shapes = dict(_one_by_one(shapes))
    random = np.random.default_rng(0)
    # Drawing billions of normal numbers would take longer than the benchmark, so each tensor is cut from one pool.
    pool = (random.standard_normal(1 << 22, np.float32) * 0.02).astype(np.float16)

    def values(name: str, shape: tuple[int, ...], _: object) -> np.ndarray:
        if len(shape) > 1:
            return np.resize(np.roll(pool[:-3], random.integers(len(pool))), shape)
        is_zero = name.endswith("bias") or spec.mlx_layout.is_shifted(name)
        return np.full(shape, not is_zero, np.float16)

    return {name: ComputedTensor(shape, partial(values, name, shape)) for name, shape in shapes.items()}


def _packed(weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
    """Random codes, with the scale that gives each matrix's outputs about the size of its inputs."""
    spec, random = weights.spec, np.random.default_rng(0)
    pool, layout = random.integers(1 << 32, size=(1 << 22) - 3, dtype=np.uint32), spec.mlx_layout
    modules = {f"{block.prefix}.{path}" for block in spec.blocks for path in block.matrices}
    for name, stored in weights.stored.items():
        if name.removesuffix(".weight") not in {*modules, spec.embed_tokens, spec.lm_head}:
            yield from ((n, v.astype(np.float16)) for n, v in layout.to_mlx(name, np.asarray(stored.read(None))))
            continue
        *leading, inputs = stored.shape
        words = np.resize(np.roll(pool, random.integers(len(pool))), (*leading, inputs // 8))
        scales = np.full((*leading, inputs // GROUP_SIZE), inputs**-0.5 / 4.6, np.float16)
        module = layout.mlx_name(name).removesuffix(".weight")
        yield from Quantized(words, scales, scales * np.float16(-7.5), 4).tensors(module).items()


def _one_by_one(shapes: dict[str, tuple[int, ...]]) -> Iterator[tuple[str, tuple[int, ...]]]:
    for name, shape in shapes.items():
        module, _, fused = name.rpartition(".")
        if not module.endswith(".experts"):
            yield name, shape
            continue
        parts = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)
        for expert, part in itertools.product(range(shape[0]), parts):
            yield f"{module}.{expert}.{part}.weight", (shape[1] // len(parts), shape[2])


def _write_tokenizer(source: Path, out: Path, size: int) -> None:
    """A BPE tokenizer, cut to the model's vocabulary."""
    described = json.loads((source / "tokenizer.json").read_text("utf-8"))
    model = described["model"]
    model["vocab"] = vocabulary = {text: index for text, index in model["vocab"].items() if index < size}
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    model["merges"] = [merge for merge in merges if all(part in vocabulary for part in (*merge, "".join(merge)))]
    (out / "tokenizer.json").write_text(json.dumps(described), "utf-8")
    settings = json.loads((source / "tokenizer_config.json").read_text("utf-8"))
    (out / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    config = json.loads((out / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | {"eos_token_id": vocabulary[settings["eos_token"]]}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tokenizer", default=TOKENIZER)
    parser.add_argument("--packed", action="store_true")
    given = parser.parse_args()
    write_random_model(json.loads((given.config / "config.json").read_text()), given.out, given.tokenizer, given.packed)
