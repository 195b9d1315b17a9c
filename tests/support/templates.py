"""Real chat templates, read from the installed trl, on tiny tokenizers that have their markers."""

import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest

from macft.data.chat.conversations import read_conversation
from macft.data.chat.rendering import render_turns
from macft.data.chat.template import SHIPPED, ChatTemplate
from macft.data.chat.tokenization import encode_chats
from macft.models.tokenization.tokenizer import Tokenizer
from tests.support import tiny

FOLDER = None
NAMES = []
if find_spec("trl"):
    FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
    NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)
# The markers in a template that its real tokenizer has as special tokens, and as ordinary added tokens.
_SPECIAL = r"<[|｜][\w▁\"]+[|｜]?>|<\w+\|>|<\w+_of_(?:turn|utterance)>"
_ADDED = r"</?(?:think|tool_call|tool_response)>|\[/?THINK\]"


def template_text(name):
    if name not in (*SHIPPED, *NAMES):
        pytest.skip(f"the installed trl does not carry {name}")
    return (SHIPPED.get(name) or FOLDER / f"{name}.jinja").read_text()


def make_tokenizer(text, sentencepiece=False):
    library = tiny.sentencepiece_tokenizer() if sentencepiece else tiny.byte_level_tokenizer(("<s>", "<pad>", "</s>"))
    add_markers(library, text)
    library.chat_template = text
    return library


def add_markers(library, text):
    """Gives a transformers tokenizer a token for each of the template's markers."""
    library.add_tokens(sorted(set(re.findall(_SPECIAL, text))), special_tokens=True)
    library.add_tokens(sorted(set(re.findall(_ADDED, text))))


def make_template(text, folder, sentencepiece=False):
    make_tokenizer(text, sentencepiece).save_pretrained(folder)
    return ChatTemplate(text, "model", Tokenizer(folder, tiny.make_config("llama")))


def make_chat_model(name, folder):
    """Saves a tiny Llama with that template, in a folder whose name says that it is tuned."""
    tokenizer = make_tokenizer(template_text(name))
    return tiny.make_model(folder / f"{name}-instruct", tokenizer=tokenizer, vocab_size=len(tokenizer))


def runs_of(ids, marks, decode):
    """Returns a pair for each stretch of the loss mask: all the tokens before it, and its own text."""
    stretches = []
    start = 0
    for has_loss, stretch in groupby(marks):
        end = start + len(list(stretch))
        if has_loss:
            stretches.append((ids[:start], decode(ids[start:end])))
        start = end
    return stretches


def trained_runs(template, messages, tools=None):
    """Returns the number of examples that a chat makes, and `runs_of` for all of them."""
    turns = render_turns(template, read_conversation(messages, tools=tools), 1 << 20)
    (sequences,) = encode_chats(template.tokenizer, [turns])
    decode = template.tokenizer.decode
    return len(sequences), [run for sequence in sequences for run in runs_of(sequence.ids, sequence.loss_mask, decode)]
