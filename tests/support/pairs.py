"""Tiny models whose tokenizers join pairs of texts as the real ones do, and rows for them."""

import transformers
from tokenizers import processors

from tests.support import tiny

_PAIR_TEMPLATES = {
    "bert": "<s> $A </s> $B:1 </s>:1",
    "deberta-v2": "<s> $A </s> $B:1 </s>:1",
    "roberta": "<s> $A </s> </s> $B </s>",
    "modernbert": "<s> $A </s> $B </s>",
}
_THINGS = ["sea", "sky", "ship", "rope", "wind", "salt", "sail", "deck", "moon", "tide", "gull", "mast"]


def pair_tokenizer(family):
    """A decoder's has a chat template, and puts nothing between the texts."""
    if family not in _PAIR_TEMPLATES:
        return tiny.byte_level_tokenizer()
    backend = tiny.byte_level_tokenizer(("<s>", "<pad>", "</s>"), None).backend_tokenizer
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair=_PAIR_TEMPLATES[family], special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    input_names = ["input_ids", "attention_mask"]
    if ":1" in _PAIR_TEMPLATES[family]:
        input_names.append("token_type_ids")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", pad_token="<pad>", eos_token="</s>", model_input_names=input_names
    )


def make_model(folder, family, **changes):
    return tiny.make_model(folder, family, tokenizer=pair_tokenizer(family), **changes)


def scored_pairs(count=24):
    """Returns pairs of different lengths, with a label and with two numbers in very different units."""
    rows = []
    for number in range(count):
        first = _THINGS[number % len(_THINGS)]
        second = _THINGS[number * 5 % len(_THINGS)]
        row = {"text": f"the {first} " * (1 + number % 3) + str(number), "text_pair": f"a {second} " * (1 + number % 4)}
        rows.append(row | {"label": "same" if first == second else "other", "price": 900.5 + 300 * (number % 3)})
        rows[-1]["share"] = 0.001 * (number % 4)
    return rows


def search_rows(count=24):
    """Returns queries that each name what their passage is about. Two queries share each passage."""
    rows = []
    for number in range(count):
        thing = _THINGS[number // 2 % len(_THINGS)]
        passage = f"The {thing} is number {number // 2}." + " Mind it." * (number // 2 % 3)
        rows.append(
            {"query": f"{'Where' if number % 2 else 'What'} is the {thing} {number // 2}?", "positive": passage}
        )
    return rows


def stock_inputs(base, rows):
    """Tokenizes rows with a `text` and a `text_pair` as one padded batch, in transformers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    texts = [[row[column] for row in rows] for column in ("text", "text_pair")]
    return tokenizer(*texts, padding=True, return_tensors="pt")
