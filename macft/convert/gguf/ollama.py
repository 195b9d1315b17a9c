"""What Ollama cannot do with a GGUF export. It runs some families in an engine of its own, and not in llama.cpp."""

from macft.convert.gguf.layout import GgufLayout
from macft.notices import notice

_OWN_ENGINE = {"gemma3", "gemma4", "gpt-oss", "lfm2", "mistral3", "nemotron_h", "nemotron_h_moe"}
_OWN_ENGINE |= {"qwen3", "qwen3moe", "qwen35", "qwen35moe"}
_OWN_RENDERER = {"gemma4": "Gemma 4", "nemotron_h": "Nemotron 3", "nemotron_h_moe": "Nemotron 3"}


def modelfile_refusal(layout: GgufLayout) -> str | None:
    """Why a Modelfile cannot give this model its template.

    For some architectures `ollama create` always sets a built-in renderer, which wins over the Modelfile's TEMPLATE.
    """
    if layout.family.name not in _OWN_RENDERER:
        return None
    return (
        f"No Modelfile is written. Ollama ignores a Modelfile's template for {layout.architecture.model_type}, and "
        f"prompts with its own for {_OWN_RENDERER[layout.family.name]}, which need not be the one that this model "
        "learned. llama.cpp and LM Studio use the template in the GGUF file."
    )


def warn_of_ollama(layout: GgufLayout, *, has_adapter: bool) -> None:
    name, kind = layout.family.name, layout.architecture.model_type
    if name == "qwen3vl":
        notice(f"Ollama 0.24 cannot load {kind} without its vision part, which is not written. llama.cpp can.")
    elif has_adapter and name in _OWN_ENGINE:
        notice(
            f"Ollama 0.24 runs {kind} in its own engine, which takes no ADAPTER. llama.cpp does, with --lora. "
            "For Ollama, export the merged model: --to gguf --quantize 8."
        )
    elif name in ("qwen3", "qwen3moe") and layout.architecture.rope_parameters(0).get("rope_type") == "yarn":
        notice(f"Ollama 0.24 applies yarn otherwise for {kind}, so its outputs differ. llama.cpp's do not.")
