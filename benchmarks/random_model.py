"""Writes a model with random weights from a config.json, as float16 shards, or at 4 bits as mlx-lm stores them.

python -m benchmarks.random_model CONFIG_FOLDER OUT [--packed] [--tokenizer MODEL]
"""

import argparse
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from macft.json_types import JsonObject
from macft.models.hub import locate
from macft.models.portable_configs import config_for_mlx
from macft.models.spec import ModelSpec, spec_from_config
from macft.models.weights.quantization import GROUP_SIZE, Quantized
from macft.models.weights.store import Weights
from macft.models.weights.tensor_files import ComputedTensor, write_shards

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

Shape = tuple[int, ...]

# Drawing billions of random numbers would take longer than the benchmark, so each tensor is cut from one pool.
_POOL_SIZE = 1 << 22
# The pool repeats with this period. It is odd, so that a matrix's rows do not repeat with it.
_POOL_PERIOD = _POOL_SIZE - 3
_WEIGHT_STD = 0.02
_BITS = 4
_CODES_PER_WORD = 32 // _BITS
# These describe codes that are uniform from 0 to 15.
_CODE_MEAN = 7.5
_CODE_STD = 4.6


def write_random_model(config: JsonObject, out: Path, tokenizer: str = TOKENIZER, packed: bool = False) -> Path:
    """Writes a config, random weights and another model's tokenizer into `out`, and returns that folder."""
    out.mkdir(parents=True, exist_ok=True)
    config = {key: value for key, value in config.items() if key not in ("quantization_config", "auto_map")}
    spec = spec_from_config(config)
    if packed:
        config = config_for_mlx(spec) | {"quantization": {"group_size": GROUP_SIZE, "bits": _BITS}}
    config |= {"dtype": "float16", "torch_dtype": "float16"}
    (out / "config.json").write_text(json.dumps(config))

    tensors = _random_tensors(spec)
    if packed:
        weights = Weights.from_tensors("random", spec, tensors)
        write_shards(out, _quantized_arrays(weights), "mlx")
    else:
        arrays = ((name, tensor.read()) for name, tensor in tensors.items())
        write_shards(out, arrays, "pt")

    config["eos_token_id"] = _write_tokenizer(locate(tokenizer).folder, out, spec.vocab_size)
    (out / "config.json").write_text(json.dumps(config))
    return out


def _tensor_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """Returns the text model's shapes as transformers has them in memory, but for experts published one by one."""
    import torch
    from transformers import AutoModel

    with torch.device("meta"):
        model = AutoModel.from_config(spec.config)
    shapes = {f"{spec.root}.{name}": tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if not spec.tie_word_embeddings and not spec.family.is_encoder:
        shapes["lm_head.weight"] = (spec.vocab_size, spec.hidden_size)
    if spec.model_type == "qwen3_moe":  # mlx-lm reads its experts in no other form.
        return _unstack_experts(shapes)
    return shapes


def _unstack_experts(shapes: dict[str, Shape]) -> dict[str, Shape]:
    """Replaces each stack of experts, (experts, outputs, inputs), by a matrix for each expert and projection."""
    unstacked = {}
    for name, shape in shapes.items():
        module, _, stack_name = name.rpartition(".")
        if not module.endswith(".experts"):
            unstacked[name] = shape
            continue
        projections = [stack_name]
        if stack_name == "gate_up_proj":
            projections = ["gate_proj", "up_proj"]
        experts, outputs, inputs = shape
        for expert in range(experts):
            for projection in projections:
                unstacked[f"{module}.{expert}.{projection}.weight"] = (outputs // len(projections), inputs)
    return unstacked


def _random_tensors(spec: ModelSpec) -> dict[str, ComputedTensor]:
    """Returns tensors that are made when they are read. Matrices are random, norms are neutral and biases are zero."""
    shapes = _tensor_shapes(spec)
    rng = np.random.default_rng(0)
    pool = (rng.standard_normal(_POOL_SIZE, np.float32) * _WEIGHT_STD).astype(np.float16)

    def values(name: str, shape: Shape, _: object) -> np.ndarray:
        if len(shape) > 1:
            rolled = np.roll(pool[:_POOL_PERIOD], rng.integers(_POOL_SIZE))
            return np.resize(rolled, shape)
        if name.endswith("bias") or spec.mlx_layout.is_shifted(name):
            return np.zeros(shape, np.float16)
        return np.ones(shape, np.float16)

    return {name: ComputedTensor(shape, partial(values, name, shape)) for name, shape in shapes.items()}


def _quantized_arrays(weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
    """Yields mlx-lm's arrays. A matrix gets random codes, scaled to make its outputs about as large as its inputs."""
    spec = weights.spec
    layout = spec.mlx_layout
    rng = np.random.default_rng(0)
    pool = rng.integers(1 << 32, size=_POOL_PERIOD, dtype=np.uint32)
    quantized_modules = {spec.embed_tokens, spec.lm_head}
    for block in spec.blocks:
        quantized_modules.update(f"{block.prefix}.{path}" for path in block.matrices)

    for name, tensor in weights.stored.items():
        if name.removesuffix(".weight") not in quantized_modules:
            for mlx_name, array in layout.to_mlx(name, np.asarray(tensor.read(None))):
                yield mlx_name, array.astype(np.float16)
            continue
        *leading, inputs = tensor.shape
        rolled = np.roll(pool, rng.integers(_POOL_PERIOD))
        words = np.resize(rolled, (*leading, inputs // _CODES_PER_WORD))
        scales = np.full((*leading, inputs // GROUP_SIZE), inputs**-0.5 / _CODE_STD, np.float16)
        biases = scales * np.float16(-_CODE_MEAN)
        module = layout.mlx_name(name).removesuffix(".weight")
        yield from Quantized(words, scales, biases, _BITS).tensors(module).items()


def _write_tokenizer(source: Path, out: Path, vocab_size: int) -> int:
    """Copies a BPE tokenizer, cut to the model's vocabulary, and returns its `eos_token_id`."""
    tokenizer = json.loads((source / "tokenizer.json").read_text("utf-8"))
    bpe = tokenizer["model"]
    vocabulary = {token: index for token, index in bpe["vocab"].items() if index < vocab_size}
    merges = []
    for merge in bpe["merges"]:
        pair = merge.split(" ") if isinstance(merge, str) else merge
        if all(token in vocabulary for token in pair) and "".join(pair) in vocabulary:
            merges.append(pair)
    bpe["vocab"] = vocabulary
    bpe["merges"] = merges
    (out / "tokenizer.json").write_text(json.dumps(tokenizer), "utf-8")

    tokenizer_config = json.loads((source / "tokenizer_config.json").read_text("utf-8"))
    tokenizer_config["tokenizer_class"] = "PreTrainedTokenizerFast"
    (out / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return vocabulary[tokenizer_config["eos_token"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tokenizer", default=TOKENIZER)
    parser.add_argument("--packed", action="store_true")
    arguments = parser.parse_args()
    config = json.loads((arguments.config / "config.json").read_text())
    write_random_model(config, arguments.out, arguments.tokenizer, arguments.packed)


if __name__ == "__main__":
    main()
