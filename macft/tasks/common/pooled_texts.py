"""Tokenizes texts whose hidden states are pooled into one vector each, as sentence-transformers does it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

from macft.data.chat.sandbox import Renderer, TemplateRefusal
from macft.data.chat.template_choice import TemplateChoice
from macft.data.examples import Tokens
from macft.errors import MacftError
from macft.models.sentence_modules.modules import DOCUMENT, QUERY, SentenceModules
from macft.tasks.common.row_reader import RowReader


class PooledTextEncoder:
    """Puts the prompt before each text, cuts it to the limit, and marks in its loss mask the tokens to pool."""

    def __init__(self, reader: RowReader) -> None:
        """It lowers the reader's `max_length` to the model's own limit, unless `data.max_length` is set."""
        self.modules = _modules_with_settings(reader)
        self._reader = reader
        self._tokenizer = reader.model.tokenizer
        reader.max_length = self.modules.max_length

    def encode(self, texts: Sequence[str], prompt: str) -> list[Tokens]:
        if self.modules.uses_chat_template:
            return self._encode_as_chats(texts, prompt)
        prefix, suffix = self._tokenizer.special_prefix_and_suffix
        prompt_ids, *encodings = self._token_ids([prompt, *(prompt + text for text in texts)])
        prompt_alone = prefix + prompt_ids + suffix
        self._require_room_beside(prompt_alone)
        first_pooled = 0
        if prompt and not self.modules.pools_prompt:
            first_pooled = self._prompt_length(prompt_alone)
        return [self._fitted(prefix, text_ids, suffix, first_pooled) for text_ids in encodings]

    def _encode_as_chats(self, texts: Sequence[str], prompt: str) -> list[Tokens]:
        """The tokens that close the user's turn stay where a text is cut, since the pooling may read only the last."""
        system = []
        if prompt:
            system.append({"role": "system", "content": prompt})
        try:
            chats = [self._render([*system, {"role": "user", "content": text}]) for text in ("0", "1 2 3 4", *texts)]
        except TemplateRefusal as error:
            raise MacftError(f"This model's chat template cannot hold a text to embed: {error.cause}.") from None
        short_sample, long_sample, *encodings = self._token_ids(chats)
        self._require_room_beside(short_sample)
        from_the_end = (short == long for short, long in zip(reversed(short_sample), reversed(long_sample)))
        closing_length = sum(takewhile(bool, from_the_end))
        sequences = []
        for ids in encodings:
            closing_start = len(ids) - closing_length
            sequences.append(self._fitted([], ids[:closing_start], ids[closing_start:], first_pooled=0))
        return sequences

    @cached_property
    def _render(self) -> Renderer:
        return Renderer(TemplateChoice(self._reader.model).text, "the model's own", self._tokenizer, None)

    def _require_room_beside(self, fixed_ids: list[int]) -> None:
        if len(fixed_ids) >= self.modules.max_length:
            raise MacftError(
                f"A limit of {self.modules.max_length:,} tokens leaves no room beside this model's prompt and special "
                "tokens. Raise data.max_length."
            )

    def _fitted(self, prefix: list[int], text_ids: list[int], suffix: list[int], first_pooled: int) -> Tokens:
        """Joins the three parts, with as much of the text as the limit allows."""
        room = self.modules.max_length - len(prefix) - len(suffix)
        if len(text_ids) > room:
            self._reader.cut.append(len(prefix) + len(text_ids) + len(suffix))
            cuts_left = self._tokenizer.library.truncation_side == "left"
            text_ids = text_ids[-room:] if cuts_left else text_ids[:room]
        ids = prefix + text_ids + suffix
        ids = ids or [self._tokenizer.pad]  # A tokenizer may drop every character of a text.
        return Tokens(ids, self._loss_mask(len(ids), first_pooled))

    def _token_ids(self, texts: list[str]) -> list[list[int]]:
        if self.modules.lowers_case:
            texts = [text.lower() for text in texts]
        return self._tokenizer.encode(texts)

    def _prompt_length(self, ids_of_prompt_alone: list[int]) -> int:
        """Counts as sentence-transformers does: the tokens of the prompt alone, without a special one at its end."""
        ends_in_special_token = any(
            last in self._tokenizer.library.all_special_ids for last in ids_of_prompt_alone[-1:]
        )
        return len(ids_of_prompt_alone) - ends_in_special_token

    def _loss_mask(self, length: int, first_pooled: int) -> bytearray:
        """Marks only what the pooling reads, so that the last layer can skip the rest."""
        start = min(first_pooled, length - 1)
        stop = length
        if self.modules.pooling == ("cls",):
            stop = start + 1
        if self.modules.pooling == ("lasttoken",):
            start = length - 1
        return bytearray(start) + b"\1" * (stop - start) + bytearray(length - stop)


def _modules_with_settings(reader: RowReader) -> SentenceModules:
    """Returns the model's modules, or those that sentence-transformers gives a plain one, as `data.*` changes them."""
    spec = reader.model.spec
    settings = reader.settings
    modules = reader.model.sentence_modules
    if modules is None:
        pooling = "mean" if spec.family.is_encoder else "lasttoken"
        modules = SentenceModules(spec.hidden_size, (pooling,), spec.max_position_embeddings)
    if settings.max_length != "auto":
        modules = replace(modules, max_length=reader.max_length)

    prompts = {QUERY: settings.query_prompt, DOCUMENT: settings.document_prompt}
    for name, setting in prompts.items():
        if setting == "auto":
            prompts[name] = modules.prompt(name)
    return modules.with_search_prompts(prompts[QUERY], prompts[DOCUMENT])
