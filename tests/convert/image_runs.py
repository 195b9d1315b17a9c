"""Tiny runs that have adapted a vision tower, and their logits after a picture in stock transformers and PEFT."""

from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

import macft
from tests.convert.gguf_cases import GEMMA3, windows, with_all_experts_active
from tests.support import samples, tiny_vision

QUESTION = "What is it?"
# llama.cpp and mlx-vlm assume the published models' values for these.
_GEMMA4 = {"vision": {"num_key_value_heads": 2}, "pad_token_id": 0}
_CHANGES = {
    "gemma3": GEMMA3,
    "gemma4": _GEMMA4,
    # In this one, an image's tokens see each other in every layer that matters, as they do in llama.cpp.
    "gemma4_26b": with_all_experts_active("gemma4", _GEMMA4 | windows(2))
    | {"use_bidirectional_attention": "vision", "sliding_window": 256}
    | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0},
    "qwen3_5_moe": with_all_experts_active("qwen3_5_moe", {}),
}
# At this width and height, neither a picture nor Qwen's position embeddings are resized. Libraries differ in that.
_SIZES = {"idefics3": (16, 16), "smolvlm": (16, 16), "gemma4": (80, 56), "gemma4_26b": (80, 56)}
_USUAL_SIZE = (24, 24)


def picture_file(path, family, seed=0):
    tiny_vision.picture(seed, *_SIZES.get(family, _USUAL_SIZE)).save(path)
    return Path(path)


def image_rows(folder, family, count=4):
    rows = []
    for number in range(count):
        image = picture_file(folder / f"{number}.png", family, number)
        rows.append({"image": image.name, "prompt": QUESTION, "completion": ("The sun.", "A star.")[number % 2]})
    return samples.write_rows(folder / "rows.jsonl", rows)


def make_base(folder, family, **changes):
    changes = _CHANGES.get(family, {}) | changes
    base = tiny_vision.make_model(folder / "base-instruct", family.removesuffix("_26b"), **changes)
    if family in ("idefics3", "smolvlm"):  # llama.cpp puts this token before an image, and the real models have it.
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(["\n\n"])
        tokenizer.save_pretrained(base)
    if family.startswith("gemma4"):
        _share_input_bounds(base / "model.safetensors")
    return base


def _share_input_bounds(path):
    """Gives the layers the same bounds on their inputs. llama.cpp clips an input in place, for all that share it."""
    tensors = load_file(path)
    for name in tensors:
        if name.endswith(("input_min", "input_max")):
            tensors[name] = np.array(-2.0 if name.endswith("min") else 2.0, np.float32)
    save_file(tensors, path, {"format": "pt"})


def train_on_images(folder, family, base=None, count=4, **changes):
    """Returns the base and the run. Two large steps move the tower's outputs far more than any rounding does."""
    base = base or make_base(folder, family)
    settings = {
        "model": base,
        "output": folder / "run",
        "data": {"train": image_rows(folder, family, count), "valid": "none"},
        "lora": {"rank": 4, "vision": True},
        "train": {"steps": 2, "batch_size": 4, "learning_rate": 3e-3, "warmup": 0},
        "machine": {"backend": "torch", "device": "cpu", "dtype": "float32"},
    }
    overrides = {key.replace("__", "."): value for key, value in changes.items()}
    if family in ("idefics3", "smolvlm"):
        overrides = {"data.image_size": _SIZES[family][0]} | overrides
    return base, Path(macft.train(settings, overrides=overrides).output)


def stock_inputs(processor_folder, image, text=None):
    """Encodes the question about an image with the processor whose files lie in a folder."""
    processor = tiny_vision.reference_processor(processor_folder)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = text or processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return processor(text=[text], images=[[str(image)]], return_tensors="pt")


def last_log_probs(model, inputs):
    """Returns (vocab_size,) for the token after the inputs."""
    with torch.no_grad():
        return model(**inputs).logits[0, -1].log_softmax(-1).numpy()
