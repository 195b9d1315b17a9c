"""Decides which written questions are kept. The checks compare words, and need no model."""

import json
import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

from macft.inference.questions.text import Term, keys_of, sentences_of, terms_beyond, terms_of

# Shares of a text's weight that the passage must have. A question has words of its own, and an answer hardly any.
_MIN_SHARE_OF_ANSWER = 0.75
_MIN_SHARE_OF_QUESTION = 1 / 3

_UNREADABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffd]")
_QUESTION_MARK = re.compile(r"[?？؟;][\"'”’»」)]*$")
# Japanese and Korean may end a question with a particle, and Thai, Lao, Burmese and Khmer use no question mark.
_NEEDS_NO_QUESTION_MARK = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\uac00-\ud7af]")
_QUESTION_WORDS = keys_of("what which who whom whose when where why how many much name called kind type")
_NEGATIONS = keys_of("not no never none cannot without")
_YES_OR_NO = re.compile(r"\W*(yes|no|true|false|s[ií]|oui|non|ja|nein|sim|não|да|нет|是|不是|はい|いいえ)\W*", re.I)

_TEXT_NOUN = "passage|excerpt|extract|paragraph|sentence|text|article|document|section|context|author|writer"
_DEFINITE_TEXT = re.compile(rf"\bthe ({_TEXT_NOUN})s?\b", re.IGNORECASE)
_POINTS_AT_THE_TEXT = re.compile(
    rf"\b(?:this|given|provided|above|according to the|based on the) (?:{_TEXT_NOUN}|table|list|page)s?\b"
    r"|\b(?:mentioned|(?:described|listed|shown|stated|discussed) (?:here|above|below)|the following)\b"
    r"|\b(?:según el|en el|este|segundo o|neste|secondo il|questo) (?:texto|testo|pasaje|párrafo|trecho|brano)\b"
    r"|\b(?:selon le|d['’]après le|dans le|ce) (?:texte|passage|paragraphe)\b"
    r"|\b(?:laut|laut dem|im|diesem|dieser) (?:Text|Abschnitt|Absatz)\b"
    r"|\b(?:в|согласно|этом) (?:тексте|тексту|отрывке|отрывку)\b"
    r"|本文|上文|文中(?:提|的|所)|这段|這段|根据文[章本]|この(?:文章|段落)|본문|이 글|지문에",
    re.IGNORECASE,
)
_PRONOUN = re.compile(r"\b(?:he|him|his|she|her|they|them|their|it|its|this|these)\b", re.IGNORECASE)
# "It" often stands for nothing, as in "How long does it take?"
_EMPTY_IT = re.compile(r"\bit (?:takes?|costs?|mean|\w+ (?:to|that|for))\b", re.IGNORECASE)


class Reason(StrEnum):
    """Why a question is dropped. The values are the keys of `dropped_by_reason`."""

    UNFINISHED = "unfinished"
    MALFORMED = "malformed"
    NEEDS_PASSAGE = "needs_passage"
    ANSWER_IN_QUESTION = "answer_in_question"
    UNSUPPORTED = "unsupported"
    DUPLICATE = "duplicate"


EXPLANATIONS = {
    Reason.UNFINISHED: "the model did not finish within --max-tokens",
    Reason.MALFORMED: "it is no question, or has no answer",
    Reason.NEEDS_PASSAGE: "the question makes no sense without the passage",
    Reason.ANSWER_IN_QUESTION: "the question gives the answer away",
    Reason.UNSUPPORTED: "the passage does not support it",
    Reason.DUPLICATE: "the question has been asked already",
}


class Dropped(Exception):
    """The question is not kept."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class QuestionAnswer(NamedTuple):
    question: str
    answer: str


def parse_reply(reply: str) -> QuestionAnswer:
    """Reads the JSON that the model wrote, or raises `Dropped`."""
    try:
        fields = json.loads(reply)
    except ValueError:
        raise Dropped(Reason.MALFORMED) from None
    question = " ".join(fields["question"].split())
    answer = " ".join(fields["answer"].split())
    is_question = _QUESTION_MARK.search(question) or _NEEDS_NO_QUESTION_MARK.search(question)
    if not is_question or not answer or _UNREADABLE.search(question + answer):
        raise Dropped(Reason.MALFORMED)
    return QuestionAnswer(question, answer)


class PassageChecker:
    """Checks questions and answers against one passage."""

    def __init__(self, passage: str, headings: Sequence[str]) -> None:
        """`headings` are those above the passage, with its document's title."""
        sentences = sentences_of(passage)
        self._sentences = [sentence.text for sentence in sentences]
        self._heading_keys = keys_of("\n".join(headings))
        self._keys = keys_of(passage) | self._heading_keys
        self._keys_by_sentence = [keys_of(sentence.text) | keys_of(sentence.heading) for sentence in sentences]
        self._names = {term.key for sentence in self._sentences for term in _names_in(sentence)}

    def supporting_sentence(self, pair: QuestionAnswer, asked_about: int) -> str:
        """Returns the sentence that has the answer, or raises `Dropped`.

        `asked_about` is the index of the sentence that the model was to ask about.
        """
        question_terms = _content_terms(pair.question)
        if not question_terms or self._needs_passage(pair.question):
            raise Dropped(Reason.NEEDS_PASSAGE)
        if _YES_OR_NO.fullmatch(pair.answer):  # No comparison of words can tell which is right.
            raise Dropped(Reason.UNSUPPORTED)

        # An answer may repeat its question, and only what it adds says anything.
        added_terms = terms_beyond(pair.answer, pair.question)
        if not added_terms:
            raise Dropped(Reason.ANSWER_IN_QUESTION)
        if not self._is_on_topic(pair.question) or _share_in(added_terms, self._keys) < _MIN_SHARE_OF_ANSWER:
            raise Dropped(Reason.UNSUPPORTED)

        # A passage has many numbers and names, and a model's usual mistake is to answer with another sentence's.
        names = self._names | {term.key for term in _names_in(pair.answer)}
        exact_keys = {term.key for term in added_terms if term.is_number or term.key in names or term.key in _NEGATIONS}
        for index in self._sentences_about(question_terms, asked_about):
            keys = self._keys_in_context(index)
            if exact_keys <= keys and _share_in(added_terms, keys):
                return self._sentences[index]
        raise Dropped(Reason.UNSUPPORTED)

    def _needs_passage(self, question: str) -> bool:
        if _POINTS_AT_THE_TEXT.search(question):
            return True
        # A passage about documents or authors may be asked about in those words.
        if not keys_of(" ".join(_DEFINITE_TEXT.findall(question))) <= self._keys:
            return True
        question = _EMPTY_IT.sub("", question)
        pronoun = _PRONOUN.search(question)
        if not pronoun or pronoun[0] == "IT":
            return False
        if pronoun[0].lower() in ("this", "these"):
            return True
        return not _content_terms(question[: pronoun.start()])

    def _is_on_topic(self, question: str) -> bool:
        """A question with a made-up name or number would teach that, whatever its answer."""
        terms = _content_terms(question)
        exact_terms = [*_names_in(question), *(term for term in terms if term.is_number)]
        if any(term.key not in self._keys for term in exact_terms):
            return False
        return _share_in(terms, self._keys) >= _MIN_SHARE_OF_QUESTION

    def _sentences_about(self, question_terms: list[Term], asked_about: int) -> list[int]:
        """Returns the sentences that match a question best, and first the one that it was to be about if that does."""
        # What the headings name is the subject of every sentence, whether or not it says so.
        terms = [term for term in question_terms if term.key not in self._heading_keys]
        shares = [_share_in(terms, keys) for keys in self._keys_by_sentence]
        best_share = max(shares)
        if not best_share:
            return [asked_about]
        best = [index for index, share in enumerate(shares) if share == best_share]
        if _share_in(terms, self._keys_in_context(asked_about)) >= best_share / 2:
            return [asked_about, *best]
        return best

    def _keys_in_context(self, index: int) -> set[str]:
        """Returns a sentence's keys, with those of the headings and of the names that its pronouns may stand for."""
        keys = self._keys_by_sentence[index] | self._heading_keys
        if index and _PRONOUN.search(self._sentences[index]):
            keys |= self._keys_by_sentence[index - 1] & self._names
        return keys


class SeenQuestions:
    """The questions that have been kept. Two are the same if they have the same terms, in any order."""

    def __init__(self, questions: Iterable[str] = ()) -> None:
        self._signatures = set(map(self._signature, questions))

    def add(self, question: str) -> None:
        """Notes a question, or raises `Dropped` if it has been seen."""
        signature = self._signature(question)
        if signature in self._signatures:
            raise Dropped(Reason.DUPLICATE)
        self._signatures.add(signature)

    @staticmethod
    def _signature(question: str) -> str:
        return " ".join(sorted({term.key for term in terms_of(question)}))


def _content_terms(question: str) -> list[Term]:
    return [term for term in terms_of(question) if term.key not in _QUESTION_WORDS]


def _names_in(sentence: str) -> list[Term]:
    """Returns the capitalized words, apart from the first, which has a capital anyway."""
    _, _, rest = sentence.partition(" ")
    return [term for term in _content_terms(rest) if term.is_capitalized]


def _share_in(terms: Sequence[Term], keys: set[str]) -> float:
    """Returns the share of the terms' weight that is among `keys`."""
    total = sum(term.weight for term in terms)
    return sum(term.weight for term in terms if term.key in keys) / max(total, 1)
