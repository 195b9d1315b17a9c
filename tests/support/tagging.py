"""Tagged rows, and tiny taggers as transformers and PEFT make them."""

import itertools
import string

import peft
import torch
import transformers

from tests.support import tiny

LABELS = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]
PEOPLE = ["Mara", "Tom Reed", "Ana", "Li Wei"]
PLACES = ["Oslo", "New York", "Lima", "San Jose"]
VERBS = ["flew to", "left", "will sail to"]


def _bio(name, entity_type):
    return [f"{'I' if index else 'B'}-{entity_type}" for index in range(len(name.split()))]


def rows():
    """Returns 48 different sentences, as `tokens` and `ner_tags`."""
    result = []
    for verb, person, place in itertools.product(VERBS, PEOPLE, PLACES):
        tags = [*_bio(person, "PER"), *["O"] * len(verb.split()), *_bio(place, "LOC"), "O"]
        result.append({"tokens": f"{person} {verb} {place} .".split(), "ner_tags": tags})
    return result


def wordpiece_tokenizer():
    """Returns an uncased BERT tokenizer, which spells out all but a few words."""
    characters = [*string.ascii_lowercase, *string.digits]
    words = ["flew", "to", "left", "new", "york", "mar", "os", "北", "京", "在"]
    pieces = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *words, *string.punctuation, *characters]
    pieces += [f"##{character}" for character in characters]
    return transformers.BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)})


def make_tagger(folder, family="bert", labels=LABELS, tokenizer=None):
    """Saves a random token classifier, and returns its folder."""
    config = tiny.make_config(family, id2label=dict(enumerate(labels)))
    model = tiny.random_model(config, transformers.AutoModelForTokenClassification)
    model.save_pretrained(folder)
    (tokenizer or wordpiece_tokenizer()).save_pretrained(folder)
    return folder


def stock_tagger(base, adapter=None, labels=LABELS):
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        base, id2label=dict(enumerate(labels)), dtype=torch.float32, attn_implementation="eager"
    )
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device="cpu")
    return model.eval()


def stock_entities(model, tokenizer, text):
    """Returns what transformers' pipeline finds, in the form of macft's `entities`."""
    pipeline = transformers.pipeline("token-classification", model, tokenizer=tokenizer, device="cpu")
    entities = pipeline(text, aggregation_strategy="first")
    return [(entity["entity_group"], entity["start"], entity["end"], round(entity["score"], 3)) for entity in entities]
