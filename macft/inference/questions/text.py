"""Cuts a passage into sentences, and a text into the terms by which it is compared with another, in any script."""

import re
import textwrap
import unicodedata
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

_MAX_SENTENCE_LENGTH = 400
_MIN_TERMS_IN_A_SENTENCE = 2
_HEADING = re.compile(r"^ {0,3}#{1,6}[ \t]+(.*)", re.MULTILINE)
_FENCE = re.compile(r"^[ \t]*(```|~~~).*", re.MULTILINE)
# A blank line, or the start of a list's item or of a table's row. Other line breaks only wrap a paragraph.
_BLOCK_BREAK = re.compile(r"\n[ \t]*(?:\n|[-*+•] |\d{1,3}[.)] |(?=\|))")
_SENTENCE_END = re.compile(r"[.!?؟।][\"'”’»)\]]* |[。！？][」』”）]*")
_ABBREVIATION = re.compile(r"\b(?:[A-ZА-Я]|Mrs?|Ms|Dr|Prof|St|No|vs|e\.g|i\.e)\. $")

# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese have no spaces, and Korean joins particles to its words.
_UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_CJK_NUMERALS = "〇零一二两三四五六七八九十百千万萬亿億"
_NUMBER = re.compile(
    rf"((?:(?<![^\s(])[-−])?(?:[1-9]\d{{0,2}}(?:[,.' ]\d{{3}})+(?!\d)|\d+)(?:[.,:]\d+)*|[{_CJK_NUMERALS}]+)"
)
_THOUSANDS_SEPARATOR = re.compile(r"[,.' ](?=\d{3}(?!\d))")
_WORD = re.compile(rf"([{_UNSPACED}]+)|[^\s{_UNSPACED}]+")
_UNSPACED_PAIR = re.compile(f"(?=((?:(?![{_CJK_NUMERALS}])[{_UNSPACED}]){{2}}))")
_CONTRACTED_NOT = re.compile(r"n['’]t\b|(?<=\bcan)not\b")
_ENGLISH_ENDING = re.compile(r"(?<=\w{3})(?:ie[sd]|ing|e[sd]?|y|(?<!s)s)$")
# Most languages inflect at the end of a word, so its start stands for all its forms.
_STEM_LENGTH = 6
_NUMBER_WEIGHT = 4

_UP_TO_NINETEEN = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: str(value) for value, word in enumerate(_UP_TO_NINETEEN.split())}
_NUMBER_WORDS |= {word: str(10 * value) for value, word in enumerate(_TENS.split(), 2)}
_NUMBER_WORDS |= {word: word for word in ("hundred", "thousand", "million", "billion", "trillion")}
_STOP_WORDS = re.compile(
    "a|an|the|of|in|on|at|to|for|from|by|with|as|into|about|and|or|but|so|if|then|than|because|also|there|"
    "is|are|was|were|be|been|being|do|does|did|has|have|had|can|could|will|would|should|s|"
    "i|my|we|our|you|your|he|his|him|she|her|it|its|they|their|them|this|that|these|those"
)


@dataclass(frozen=True)
class Term:
    """A word's stem, a number, or two neighbouring characters of a script that has no spaces."""

    key: str
    """It is the same in any letter case, and for most forms of the word."""
    weight: int
    """About its length, since in every language the words that say least are short."""
    is_number: bool = False
    is_capitalized: bool = False


class Sentence(NamedTuple):
    text: str
    heading: str
    """The last heading before it within its passage, if there is one."""


def sentences_of(passage: str) -> list[Sentence]:
    """Returns the sentences of a passage of Markdown, each on one line. A list's item or a table's row is one too."""
    first_body, *rest = _HEADING.split(_FENCE.sub("", passage))
    sections = [("", first_body), *zip(rest[::2], rest[1::2])]
    return [Sentence(text, heading) for heading, body in sections for text in _sentences_in_section(body)]


def _sentences_in_section(body: str) -> list[str]:
    sentences = []
    for block in _BLOCK_BREAK.split(f"\n{body}"):
        for sentence in _split_at_sentence_ends(" ".join(block.split())):
            # Thai ends a sentence with nothing but a space.
            sentences += textwrap.wrap(sentence, _MAX_SENTENCE_LENGTH)
    return [sentence for sentence in sentences if len(terms_of(sentence)) >= _MIN_TERMS_IN_A_SENTENCE]


def _split_at_sentence_ends(paragraph: str) -> list[str]:
    sentences = []
    start = 0
    for end_mark in _SENTENCE_END.finditer(paragraph):
        end = end_mark.end()
        goes_on = paragraph[end : end + 1].islower()
        if not goes_on and not _ABBREVIATION.search(paragraph, max(start, end - 8), end):
            sentences.append(paragraph[start:end])
            start = end
    return [*sentences, paragraph[start:]]


def terms_of(text: str) -> list[Term]:
    """Returns a text's terms in order, without English stop words."""
    text = _CONTRACTED_NOT.sub(" not", unicodedata.normalize("NFKC", text))
    text = "".join(str(unicodedata.decimal(character, character)) for character in text)
    terms = []
    # The numbers are at the odd indices, and the text between them at the even ones.
    for index, piece in enumerate(_NUMBER.split(text)):
        if index % 2:
            terms.append(Term(_canonical_number(piece), _NUMBER_WEIGHT, is_number=True))
        else:
            terms += _word_terms(piece)
    return terms


def _canonical_number(number: str) -> str:
    """Writes 1,200.5 and 1 200,5 alike."""
    number = number.replace("−", "-")
    if not number.lstrip("-").startswith("0"):
        number = _THOUSANDS_SEPARATOR.sub("", number)
    return number.replace(",", ".")


def _word_terms(text: str) -> list[Term]:
    # A regular expression's \w would cut a word at each of Devanagari's vowel signs.
    letters = "".join(character if unicodedata.category(character)[0] in "LM" else " " for character in text)
    terms = []
    for match in _WORD.finditer(letters):
        word = match[0].casefold()
        if match[1]:
            pairs = ["".join(pair) for pair in pairwise(word)]
            terms += [Term(key, len(key)) for key in pairs or [word]]
        elif word in _NUMBER_WORDS:
            terms.append(Term(_NUMBER_WORDS[word], _NUMBER_WEIGHT, is_number=True))
        elif not _STOP_WORDS.fullmatch(word):
            stem = _ENGLISH_ENDING.sub("", word)[:_STEM_LENGTH]
            terms.append(Term(stem, len(word), is_capitalized=match[0][0].isupper()))
    return terms


def terms_beyond(text: str, other: str) -> list[Term]:
    """Returns the terms of a text that another lacks."""
    other_keys = keys_of(other)
    # Where a script has no spaces, a pair of characters that straddles a repeated phrase's end is no new word.
    characters = list(text)
    for pair in _UNSPACED_PAIR.finditer(text):
        if pair[1] in other_keys:
            characters[pair.start(1) : pair.end(1)] = "  "
    return [term for term in terms_of("".join(characters)) if term.key not in other_keys]


def keys_of(text: str) -> set[str]:
    """Returns the keys that a term of another text may match: those of its terms, and each unspaced character."""
    keys = {term.key for term in terms_of(text)}
    return keys.union(re.findall(f"(?![{_CJK_NUMERALS}])[{_UNSPACED}]", text))
