"""What mlx-vlm needs in an `mlx` export beyond what mlx-lm does, and the model card's snippet for it."""

from macft.convert.formats.base import Library
from macft.convert.formats.usage import IMAGE_FILE, IMAGE_QUESTION, UsageContext
from macft.convert.merging import drop_audio_config
from macft.convert.request import ExportRequest
from macft.convert.tower import check_per_layer_inputs
from macft.errors import MacftError
from macft.json_types import JsonObject
from macft.models.configs import plain_json
from macft.models.spec import ModelSpec

MLX_VLM = Library("mlx-vlm", hub_name="mlx", backend="mlx")


def check_mlx_vlm_can_run(spec: ModelSpec) -> None:
    """Refuses a model that mlx-vlm would run wrongly."""
    check_per_layer_inputs(spec, MLX_VLM.name)
    if spec.model_type == "gemma3" and not spec.tie_word_embeddings:
        raise MacftError("mlx-vlm would take this model's embedding for its output head. Export to hf or gguf.")


def needs_copy_of_tied_head(request: ExportRequest) -> bool:
    """Tells whether mlx-vlm wants an `lm_head` in the files, although the model's is its embedding."""
    spec = request.base.spec
    if not request.has_tower or not spec.tie_word_embeddings:
        return False
    # For Gemma 3 it copies the embedding's weight by itself, but not a quantized one's scales.
    return spec.family.mlx.has_text_model_only or (spec.model_type == "gemma3" and bool(request.bits))


def add_vision_settings(config: JsonObject, spec: ModelSpec) -> None:
    """Adds to a config the keys that mlx-vlm reads, where transformers leaves them out or has them elsewhere."""
    assert spec.vision
    drop_audio_config(config)
    # mlx-vlm's defaults are not transformers', so the values that equal those are written too.
    tower_settings = plain_json(spec.vision.config.to_dict())
    config["vision_config"] |= {
        key: value
        for key, value in tower_settings.items()
        if key not in config["vision_config"] and not key.startswith("_")
    }
    if spec.model_type == "qwen3_vl":
        config["vision_config"]["model_type"] = spec.model_type  # The published configs have it so too.
    if spec.model_type == "gemma3":
        text_config = config["text_config"]
        text_config["mm_tokens_per_image"] = config["mm_tokens_per_image"]
        text_config["rope_global_base_freq"] = text_config["rope_theta"]


def mlx_vlm_snippet(context: UsageContext) -> str:
    """Returns a snippet that asks the model about a picture."""
    statements = [
        "model, processor = load(repo)",
        f'prompt = apply_chat_template(processor, model.config, "{IMAGE_QUESTION}", num_images=1)',
        f'print(generate(model, processor, prompt, ["{IMAGE_FILE}"], max_tokens=50).text)',
    ]
    return context.python_snippet(["from mlx_vlm import apply_chat_template, generate, load"], statements)
