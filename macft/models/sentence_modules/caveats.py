"""Notices for embedding models whose files do not say all that their authors do to a text.

sentence-transformers gives the same vectors as macft in these cases, and both differ from what the authors intend.
"""

import re
from pathlib import Path

from macft.errors import listing
from macft.files import read_json
from macft.models.base import BaseModel
from macft.models.sentence_modules.modules import DOCUMENT, QUERY, SentenceModules
from macft.notices import notice

_E5_NAME = re.compile(r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?", re.IGNORECASE)
_E5_QUERY_PROMPT = "query: "
_E5_DOCUMENT_PROMPT = "passage: "


def say_if_run_otherwise_than_intended(model: BaseModel) -> None:
    """Tells the user of an embedding model's own code, which is never run, and of an end token that is not added."""
    modules = model.sentence_modules
    if modules is None:
        return
    if "AutoModel" in (model.spec.config_json.get("auto_map") or ()):
        notice(
            f"{model.name} has code of its own, which macft does not run. It is run as transformers' "
            f"{model.spec.model_type}, so its vectors may differ from those that trust_remote_code gives."
        )
    if "lasttoken" in modules.pooling and _drops_end_token(model):
        notice(
            f"{model.name} pools its last token, and its tokenizer_config.json asks for an end token there, which "
            "transformers does not add. To add it, use a copy whose tokenizer was loaded with add_bos_token=True and "
            "add_eos_token=True, and saved again."
        )


def _drops_end_token(model: BaseModel) -> bool:
    """transformers 5 follows tokenizer.json, where 4 let `add_eos_token` override that. E5-Mistral relies on it."""
    path = model.tokenizer_folder / "tokenizer_config.json"
    if not path.is_file() or not read_json(path).get("add_eos_token"):
        return False
    _, suffix = model.tokenizer.special_prefix_and_suffix
    return not suffix


def suggest_prompts(model: BaseModel, modules: SentenceModules, sample_query: str) -> None:
    """Tells the user of prompts that a model expects for search, if neither it nor the data gives a query one."""
    if modules.prompt(QUERY) or model.sentence_files:
        return
    is_e5 = _E5_NAME.fullmatch(Path(model.files.plain_name).name)
    if is_e5 and not sample_query.startswith(_E5_QUERY_PROMPT):
        notice(
            "E5 was trained with a prompt before each text, which its files do not name. "
            f'Set "data.query_prompt={_E5_QUERY_PROMPT}" and "data.document_prompt={_E5_DOCUMENT_PROMPT}".'
        )
    unused_names = []
    for name, prompt in modules.prompts.items():
        if prompt and prompt != modules.prompt(DOCUMENT):
            unused_names.append(name)
    if unused_names:
        notice(
            f"Queries get no prompt, since none of this model's is named {QUERY}. It has {listing(unused_names)}. "
            "To use one, set data.query_prompt to its text."
        )
