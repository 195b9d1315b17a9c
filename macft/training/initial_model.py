"""Opens the model that a run starts from: the base, with any new tokens, and any adapter that `lora.init` names."""

from macft.adapters.reading import CONFIG
from macft.adapters.source import Source, open_source
from macft.data.chat.template_choice import TemplateChoice
from macft.errors import MacftError
from macft.models.base import BaseModel, open_model
from macft.recipe import Recipe
from macft.runs.migrations import SetupRules


def open_model_and_init(recipe: Recipe, rules: SetupRules) -> tuple[BaseModel, Source | None]:
    """Opens the base model, with any new tokens added to its tokenizer, and what `lora.init` names."""
    init = None
    if recipe.lora.init:
        init = open_source(recipe.lora.init, recipe.model, verify_base=False)
        model = init.model
    else:
        model = open_model(recipe.model)
        if rules.refuses_adapter_in_model and (model.files.folder / CONFIG).is_file():
            raise MacftError(
                f"{recipe.model} holds an adapter beside its weights, which eval and generate apply. To continue "
                f"training that adapter, add lora.init={recipe.model}. To train without it, move its {CONFIG} away."
            )

    chat_template = ""
    if recipe.new_tokens:
        if _has_lora_on_embedding_or_lm_head(model):
            raise MacftError(
                "lora.init has LoRA on the embedding or the head, which PEFT cannot hold beside new_tokens."
            )
        # The template shows which of the new tokens are chat markers.
        chat_template = _chat_template_text(recipe, model)
    return model.with_new_tokens(recipe.new_tokens, chat_template), init


def _has_lora_on_embedding_or_lm_head(model: BaseModel) -> bool:
    if not model.embedding_changes:
        return False
    return any(change.lora for change in model.embedding_changes.matrix_changes)


def _chat_template_text(recipe: Recipe, model: BaseModel) -> str:
    setting = recipe.data.chat_template
    if setting == "auto":
        return str(model.tokenizer.library.chat_template or "")
    return TemplateChoice(model, setting).text
