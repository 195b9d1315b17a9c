"""Gives each of a model's completions the constraint for what its reply must be."""

from collections.abc import Collection, Sequence
from functools import lru_cache

from macft.data.chat.replies import MAX_TAG_TOKENS, ReplyParser
from macft.data.chat.template import ChatTemplate
from macft.inference.structured.constraint import Constraint, Vocabulary
from macft.inference.structured.grammar import SPACE, Grammar, json_answer, reasoning_block
from macft.inference.structured.tool_calls import AllowedCalls, required_calls, text_and_calls
from macft.models.tokenization.tokenizer import Tokenizer

_VOCABULARIES_KEPT = 4


@lru_cache(_VOCABULARIES_KEPT)
def _shared_vocabulary(tokenizer: Tokenizer, vocab_size: int, stop_tokens: frozenset[int]) -> Vocabulary:
    """A large vocabulary takes a second to index, and a server's models and templates mostly have the same one."""
    return Vocabulary(tokenizer, vocab_size, stop_tokens)


class ReplyConstraints:
    """Writes the grammars for one model under one chat template."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, stop_tokens: Collection[int], template: ChatTemplate | None
    ) -> None:
        self.vocabulary = _shared_vocabulary(tokenizer, vocab_size, frozenset(stop_tokens))
        self._tokenizer = tokenizer
        self._template = template

    def for_text(self, schema: str) -> Constraint:
        """Returns the constraint for JSON that continues a plain text."""
        grammar = Grammar(self.vocabulary)
        return self.vocabulary.constraint(grammar.text_of(f"{SPACE} {json_answer(grammar, schema, None)}"))

    def for_answer(self, prompt: Sequence[int], schema: str) -> Constraint:
        """Returns the constraint for an assistant's turn whose answer is JSON."""
        grammar = Grammar(self.vocabulary)
        answer = json_answer(grammar, schema, self._template)
        return self.vocabulary.constraint(grammar.text_of(f"{self._reasoning(grammar, prompt)} {answer}"))

    def grammar_of_calls(
        self, prompt: Sequence[int], schema: str | None, allowed: AllowedCalls, replies: ReplyParser
    ) -> str:
        """Returns the grammar of a turn that may call tools. An answer in the place of calls must fit `schema`."""
        template = self._template
        parser = replies.tool_call_parser
        assert template and parser
        grammar = Grammar(self.vocabulary)
        if allowed.is_required:
            body = required_calls(grammar, allowed, template, parser)
        elif schema:
            calls = required_calls(grammar, allowed, template, parser)
            body = grammar.one_of([json_answer(grammar, schema, template), calls])
        else:
            body = text_and_calls(grammar, allowed, template, parser)
        return grammar.text_of(f"{self._reasoning(grammar, prompt)} {body}")

    def _reasoning(self, grammar: Grammar, prompt: Sequence[int]) -> str:
        tags = self._template.tags if self._template else None
        return reasoning_block(grammar, tags, self._tokenizer.decode(prompt[-MAX_TAG_TOKENS:]))
