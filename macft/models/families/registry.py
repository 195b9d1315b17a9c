"""Finding the family of a `model_type`, and refusing the models that macft cannot run correctly."""

from __future__ import annotations

from typing import TYPE_CHECKING

from macft.errors import MacftError, listing
from macft.json_types import JsonObject
from macft.models.auto_classes import model_class_name
from macft.models.configs import setting
from macft.models.families.checked import CHECKED, CHECKED_FAMILIES
from macft.models.families.family import Family
from macft.models.families.verified import FAMILIES

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def is_verified(model_type: str) -> bool:
    return model_type in FAMILIES


def family_of(model_type: str) -> Family:
    """Returns a verified family, or a checked one for any other causal language model that transformers has."""
    if is_verified(model_type):
        return FAMILIES[model_type]
    if not model_class_name(model_type, "CAUSAL_LM"):
        encoders = listing(name for name, family in FAMILIES.items() if family.is_encoder)
        raise MacftError(
            f"The model family {model_type} is not supported. macft takes the causal language models that this "
            f"version of transformers has, and the encoders {encoders}."
        )
    family = CHECKED_FAMILIES.get(model_type, CHECKED)
    if family.refusal:
        raise MacftError(f"The model family {model_type} is not supported: {family.refusal}.")
    return family


def refuse_unsupported_config(family: Family, config: PreTrainedConfig, config_json: JsonObject) -> None:
    """Raises if the config asks for something that macft does not do for this family."""
    text_config = config.get_text_config()
    text_type = text_config.model_type
    if family.verified and not is_verified(text_type) and not text_type.endswith("_text"):
        raise MacftError(f"A {config.model_type} model around a {text_type} one is not supported.")

    for key in ("vocab_size", "hidden_size", "num_hidden_layers"):
        if not isinstance(getattr(text_config, key, None), int):
            raise MacftError(f"The model family {config.model_type} is not supported: its config has no {key}.")
    for key in family.unsupported:
        if getattr(text_config, key, None):
            raise MacftError(f"Models with {key} are not supported.")
    _refuse_bidirectional_decoder(family, text_config)

    position_embedding_type = config_json.get("position_embedding_type", "absolute")
    is_like_bert = family.is_encoder and setting(text_config, "is_decoder") is not None
    if is_like_bert and position_embedding_type != "absolute":
        raise MacftError(f"position_embedding_type {position_embedding_type} is not supported.")

    if not family.verified and setting(text_config, "rope_parameters", default={}).get("rope_type") == "longrope":
        raise MacftError(f"The rope type longrope is not supported for {config.model_type}.")


def _refuse_bidirectional_decoder(family: Family, text_config: PreTrainedConfig) -> None:
    """Embedding models set these keys in any family, even where only their own code reads them."""
    if family.is_encoder:
        return
    # With "vision", only an image's tokens see each other.
    is_bidirectional = getattr(text_config, "use_bidirectional_attention", None) not in (None, False, "vision")
    is_causal = getattr(text_config, "is_causal", True)
    if is_bidirectional or not is_causal:
        key = "use_bidirectional_attention" if is_bidirectional else "is_causal"
        raise MacftError(
            f"This decoder attends in both directions ({key}), as EmbeddingGemma does, and that is not supported. "
            "For embeddings, choose an encoder, or a causal model such as Qwen3-Embedding."
        )
