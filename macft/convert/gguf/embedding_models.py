"""What an embedding model needs beyond a language model: its pooling, and the end token that its tokenizer adds.

llama.cpp has nothing else of a model's sentence-transformers modules, so one that needs more is refused.
"""

from macft.adapters.source import Source
from macft.errors import MacftError
from macft.models.sentence_modules.modules import DOCUMENT, QUERY, Dense, SentenceModules
from macft.notices import notice, say

# The values of llama.cpp's `enum llama_pooling_type`.
_POOLING_TYPES: dict[tuple[str, ...], int] = {
    ("mean",): 1,
    ("lasttoken",): 3,
}
# llama.cpp loads these without an output head, which an embedding model's files often lack.
_TYPES_WITH_OPTIONAL_HEAD = ("llama", "mistral", "qwen2", "qwen3")


def check_embedding_model(source: Source, modules: SentenceModules) -> None:
    """Refuses an embedding model whose vectors would be others in llama.cpp."""
    problem = _problem_with_modules(modules) or _problem_with_model(source)
    if problem:
        raise MacftError(f"GGUF is not written for an embedding model that {problem}. Export to hf.")


def _problem_with_modules(modules: SentenceModules) -> str | None:
    if modules.pooling not in _POOLING_TYPES:
        return f"pools by {' and '.join(modules.pooling)}, and not by the mean or the last token"
    if any(isinstance(layer, Dense) for layer in modules.layers):
        return "has dense layers after its pooling"
    has_prompts = any(modules.prompts.values())
    if has_prompts and not modules.pools_prompt and modules.pooling == ("mean",):
        return "leaves its prompt out of the mean"
    if modules.lowers_case:
        return "sets do_lower_case"
    if modules.uses_chat_template:
        return "puts its texts into a chat template"
    return None


def _problem_with_model(source: Source) -> str | None:
    model = source.model
    prefix, suffix = model.tokenizer.special_prefix_and_suffix
    if len(prefix) > 1 or len(suffix) > 1:
        return "puts more than one special token before or after a text"
    weights = model.weights()
    has_head = f"{weights.spec.lm_head}.weight" in weights
    needs_head = not weights.spec.tie_word_embeddings and model.spec.model_type not in _TYPES_WITH_OPTIONAL_HEAD
    if needs_head and not has_head:
        return "has no output head, which llama.cpp wants in this family"
    return None


def pooling_settings(source: Source) -> dict[str, int]:
    """Returns the header's setting by which llama.cpp and Ollama know an embedding model. Another model has none."""
    modules = source.metadata.sentence_modules
    if modules is None:
        return {}
    return {"pooling_type": _POOLING_TYPES[modules.pooling]}


def added_end_token(source: Source) -> int | None:
    """Returns the token that goes after each text to embed, if any does.

    llama.cpp can add only its EOS token there, so the file names this as that. Qwen3-Embedding's is not its EOS token.
    """
    if source.metadata.sentence_modules is None:
        return None
    _, suffix = source.model.tokenizer.special_prefix_and_suffix
    return next(iter(suffix), None)


def say_what_is_left_to_the_client(modules: SentenceModules) -> None:
    """Tells the user what macft does to a text or a vector that llama.cpp does not."""
    for name in (QUERY, DOCUMENT):
        prompt = modules.prompt(name)
        if prompt:
            notice(f"llama.cpp and Ollama add no prompt. Begin each {name} with {prompt!r}.")
    if modules.dimensions < modules.hidden_size:
        notice(f"This model has truncate_dim, so keep only the first {modules.dimensions:,} numbers of each vector.")
    say(f"macft cuts a text at {modules.max_length:,} tokens, and llama.cpp does not.")
