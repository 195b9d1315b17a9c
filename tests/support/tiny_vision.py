"""Tiny random vision-language models, each with its family's real chat template, markers and image processor."""

import json
from importlib import import_module

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.tiny_models import random_model, tiny_config
from tests.support import templates, tiny

FAMILIES = ["idefics3", "smolvlm", "qwen3_vl", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4"]
VOCABULARY = 704
"""It leaves room for the markers, beyond a tiny text model's vocabulary."""

_TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "depth": 3,
    "num_heads": 2,
    "patch_size": 4,
    "num_position_embeddings": 36,
}
_TOWERS = {
    "idefics3": _TOWER | {"image_size": 16, "patch_size": 4},
    "qwen3_vl": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]},
    "qwen3_5": _QWEN_TOWER,
    "gemma3": _TOWER | {"image_size": 24, "patch_size": 4, "vision_use_head": False},
    "gemma4": {
        **_TOWER,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "patch_size": 4,
        "pooling_kernel_size": 2,
        "position_embedding_size": 160,
        "use_clipped_linears": True,
        "standardize": True,
    },
}
_IDEFICS3_PROCESSOR = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
_QWEN_PROCESSOR = {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": 40 * 40}}
# Each family's image processor: its module, its class, and its settings.
_PROCESSORS = {
    "idefics3": ("idefics3", "Idefics3", _IDEFICS3_PROCESSOR),
    "smolvlm": ("smolvlm", "SmolVLM", _IDEFICS3_PROCESSOR),
    "qwen3_vl": ("qwen2_vl", "Qwen2VL", _QWEN_PROCESSOR),
    "gemma3": ("gemma3", "Gemma3", {"size": {"height": 24, "width": 24}}),
    "gemma4": ("gemma4", "Gemma4", {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}),
}
_PROCESSOR_CONFIGS = {
    "idefics3": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
    "smolvlm": {"processor_class": "SmolVLMProcessor", "image_seq_len": 4},
    "qwen3_vl": {"processor_class": "Qwen3VLProcessor"},
    "gemma3": {"processor_class": "Gemma3Processor", "image_seq_length": 9},
    "gemma4": {"processor_class": "Gemma4Processor", "image_seq_length": 70},
}
_TEMPLATES = {
    "idefics3": "smolvlm",
    "qwen3_vl": "qwen3_vl",
    "qwen3_5": "qwen3_5_nothink",
    "gemma3": "gemma3",
    "gemma4": "gemma4",
}
# The BOS, padding and EOS tokens.
_SPECIALS = {
    "idefics3": ("<|im_start|>", "<pad>", "<end_of_utterance>"),
    "qwen3_vl": ("<|im_start|>", "<pad>", "<|im_end|>"),
    "gemma3": ("<bos>", "<pad>", "<end_of_turn>"),
    "gemma4": ("<bos>", "<pad>", "<turn|>"),
}
_MARKERS = {
    "idefics3": {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
    },
    "qwen3_vl": {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    "gemma3": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    "gemma4": {
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "video_token": "<|video|>",
        "audio_token": "<|audio|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
    },
}
_TILE_MARKERS = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
_IS_LIKE = {"smolvlm": "idefics3", "qwen3_5_moe": "qwen3_5", "qwen3_5": "qwen3_vl"}


def _entry(table, family):
    """Returns a family's entry, or else that of the family that it is like."""
    return table[family] if family in table else _entry(table, _IS_LIKE[family])


def make_tokenizer(family):
    template = templates.template_text(_entry(_TEMPLATES, family))
    markers = _entry(_MARKERS, family)
    tokenizer = tiny.byte_level_tokenizer(_entry(_SPECIALS, family), template, extra_special_tokens=dict(markers))
    templates.add_markers(tokenizer, template)
    if "fake_image_token" in markers:
        tokenizer.add_tokens(_TILE_MARKERS, special_tokens=True)
    return tokenizer


def make_config(family, tokenizer, vision=None, **changes):
    """`vision` are changes to the tower's config, and `changes` to the text model's."""
    changes = {"vocab_size": VOCABULARY} | changes
    if family == "gemma4":
        changes = {"vocab_size_per_layer_input": VOCABULARY} | changes
    text_config = tiny_config(family, **changes).text_config
    tower = _entry(_TOWERS, family) | (vision or {})
    if family.startswith("qwen"):
        tower["out_hidden_size"] = text_config.hidden_size

    settings = {"text_config": text_config.to_dict(), "vision_config": tower}
    for role, marker in _entry(_MARKERS, family).items():
        if role not in ("fake_image_token", "global_image_token", "eoa_token"):
            key = f"{role}_index" if family == "gemma3" else f"{role}_id"
            settings[key] = tokenizer.convert_tokens_to_ids(marker)
    if family == "gemma3":
        settings["mm_tokens_per_image"] = _PROCESSOR_CONFIGS[family]["image_seq_length"]
    return transformers.AutoConfig.for_model(family, **json.loads(json.dumps(settings)))


def make_model(folder, family="idefics3", dtype="float32", vision=None, processor=None, **changes):
    """Saves a random model, its tokenizer and its processor's configs in the folder, and returns that.

    `vision` are changes to the tower's config, `processor` to the image processor's, and `changes` to the text model's.
    Gemma 4 is of the E series, unless it gets `use_bidirectional_attention="vision", hidden_size_per_layer_input=0`.
    """
    tokenizer = make_tokenizer(family)
    model = random_model(make_config(family, tokenizer, vision, **changes), transformers.AutoModelForImageTextToText)
    _randomize_tower(model)
    if family == "gemma4":
        _scale_attention_scores(model.model.language_model)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    _, _, settings = _entry(_PROCESSORS, family)
    _image_processor_class(family)(**settings | (processor or {})).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(_entry(_PROCESSOR_CONFIGS, family)))
    return folder


def _randomize_tower(model):
    """Gives a patch convolution the scale of a linear layer, and Gemma 4's buffers values that have an effect."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if "patch_embed" in name and tensor.ndim > 3:
            tensor.normal_(0, tensor[0].numel() ** -0.5, generator=generator)
        elif name.endswith(("input_min", "output_min")):
            tensor.uniform_(-2.5, -1.5, generator=generator)
        elif name.endswith(("input_max", "output_max", "std_bias", "std_scale")):
            tensor.uniform_(1.5, 2.5, generator=generator)


def _scale_attention_scores(text_model):
    """Puts the usual 1/sqrt(head_dim), which Gemma 4's attention lacks, into the weights of its keys' norm.

    Without it, the softmax is so sharp that transformers' own gradients in float32 are 1e-4 from those in float64.
    """
    for name, parameter in text_model.named_parameters():
        if name.endswith("k_norm.weight"):
            parameter.data *= len(parameter) ** -0.5


def _image_processor_class(family):
    name, prefix, _ = _entry(_PROCESSORS, family)
    module = import_module(f"transformers.models.{name}.image_processing_pil_{name}")
    return getattr(module, f"{prefix}ImageProcessorPil")


def reference_processor(folder):
    """Returns transformers' whole processor for a tiny model, without the video part that needs torchvision."""
    family = json.loads((folder / "config.json").read_text())["model_type"]
    # SmolVLM's own class needs num2words, and treats images as Idefics3's does.
    settings = dict(_entry(_PROCESSOR_CONFIGS, "idefics3" if family == "smolvlm" else family))

    class Processor(getattr(transformers, settings.pop("processor_class"))):
        def check_argument_for_proper_class(self, _name, _argument):
            return None

    if family == "gemma4":
        settings |= {"feature_extractor": None, "video_processor": None}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    image_processor = _image_processor_class(family).from_pretrained(folder)
    return Processor(
        image_processor=image_processor, tokenizer=tokenizer, chat_template=tokenizer.chat_template, **settings
    )


def picture(seed, width=40, height=24):
    """Returns an RGB image of noise."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)
