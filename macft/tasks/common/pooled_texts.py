"""Tokenizes texts whose hidden states are pooled into one vector each, as sentence-transformers does it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from macft.data.chat.sandbox import Renderer, TemplateRefusal
from macft.data.chat.template_choice import TemplateChoice
from macft.data.examples import Tokens
from macft.errors import MacftError
from macft.models.sentence_modules.modules import DOCUMENT, QUERY, SentenceModules
from macft.models.spec import ModelSpec
from macft.models.tokenization.tokenizer import Tokenizer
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
        """Returns the tokens of each text after the prompt, which may be empty."""
        if self.modules.uses_chat_template:
            return self._encode_as_chats(texts, prompt)
        prefix, suffix = self._tokenizer.special_prefix_and_suffix
        (prompt_ids,) = self._token_ids([prompt])
        prompt_alone = prefix + prompt_ids + suffix
        self._require_room_beside(prompt_alone)

        first_pooled = 0
        if prompt and not self.modules.pools_prompt:
            first_pooled = self._prompt_length(prompt_alone)
        # The two are tokenized together, since a prompt's last space is usually a part of the text's first token.
        encodings = self._token_ids([prompt + text for text in texts])
        return [self._fitted(prefix, text_ids, suffix, first_pooled) for text_ids in encodings]

    def _encode_as_chats(self, texts: Sequence[str], prompt: str) -> list[Tokens]:
        """The tokens that close the user's turn stay where a text is cut, since the pooling may read only the last."""
        # What two different chats end in is the template's.
        short_sample, long_sample = self._chat_token_ids(["0", "1 2 3 4"], prompt)
        self._require_room_beside(short_sample)
        closing_length = _common_suffix_length(short_sample, long_sample)

        sequences = []
        for ids in self._chat_token_ids(texts, prompt):
            closing_start = len(ids) - closing_length
            opening_and_text = ids[:closing_start]
            closing = ids[closing_start:]
            sequences.append(self._fitted([], opening_and_text, closing, first_pooled=0))
        return sequences

    def _chat_token_ids(self, texts: Sequence[str], prompt: str) -> list[list[int]]:
        """Returns the tokens of each text as a user's message, after any prompt as a system message."""
        system_messages = []
        if prompt:
            system_messages.append({"role": "system", "content": prompt})
        chats = []
        for text in texts:
            message = {"role": "user", "content": text}
            try:
                chats.append(self._render([*system_messages, message]))
            except TemplateRefusal as error:
                raise MacftError(f"This model's chat template cannot hold a text to embed: {error.cause}.") from None
        return self._token_ids(chats)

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
        special_count = len(prefix) + len(suffix)
        room = self.modules.max_length - special_count
        if len(text_ids) > room:
            self._reader.cut.append(special_count + len(text_ids))
            text_ids = self._truncated(text_ids, room)
        ids = prefix + text_ids + suffix
        if not ids:  # A tokenizer may drop every character of a text.
            ids = [self._tokenizer.pad]
        return Tokens(ids, self._loss_mask(len(ids), first_pooled))

    def _truncated(self, ids: list[int], length: int) -> list[int]:
        """Cuts at the end at which the model's tokenizer does."""
        if self._tokenizer.library.truncation_side == "left":
            return ids[-length:]
        return ids[:length]

    def _token_ids(self, texts: list[str]) -> list[list[int]]:
        if self.modules.lowers_case:
            texts = _lowercased(texts, self._tokenizer)
        return self._tokenizer.encode(texts)

    def _prompt_length(self, ids_of_prompt_alone: list[int]) -> int:
        """Counts as sentence-transformers does: the tokens of the prompt alone, without a special one at its end."""
        length = len(ids_of_prompt_alone)
        if length and ids_of_prompt_alone[-1] in self._tokenizer.library.all_special_ids:
            return length - 1
        return length

    def _loss_mask(self, length: int, first_pooled: int) -> bytearray:
        """Marks only what the pooling reads, so that the last layer can skip the rest."""
        start = min(first_pooled, length - 1)
        stop = length
        if self.modules.pooling == ("cls",):
            stop = start + 1
        if self.modules.pooling == ("lasttoken",):
            start = length - 1
        return bytearray(start) + b"\1" * (stop - start) + bytearray(length - stop)


def _lowercased(texts: list[str], tokenizer: Tokenizer) -> list[str]:
    """Does what `do_lower_case` does in sentence-transformers, which gives the tokenizer a normalizer.

    That never sees an added token, so `[SEP]` stays one. And it maps letter by letter, with no final sigma.
    """
    from tokenizers.normalizers import Lowercase

    lowercase = Lowercase().normalize_str
    added_token = tokenizer.matcher(tokenizer.added_texts)
    lowercased_texts = []
    for text in texts:
        pieces = []
        end = 0
        for match in added_token.finditer(text):
            pieces.append(lowercase(text[end : match.start()]))
            pieces.append(match.group())
            end = match.end()
        pieces.append(lowercase(text[end:]))
        lowercased_texts.append("".join(pieces))
    return lowercased_texts


def _common_suffix_length(first: list[int], second: list[int]) -> int:
    """Returns how many of their last tokens two sequences share."""
    length = 0
    for first_id, second_id in zip(reversed(first), reversed(second)):
        if first_id != second_id:
            break
        length += 1
    return length


def _modules_with_settings(reader: RowReader) -> SentenceModules:
    """Returns the model's modules, or those that sentence-transformers gives a plain one, as `data.*` changes them."""
    settings = reader.settings
    modules = reader.model.sentence_modules or _default_modules(reader.model.spec)
    if settings.max_length != "auto":
        modules = replace(modules, max_length=reader.max_length)

    query_prompt = settings.query_prompt
    if query_prompt == "auto":
        query_prompt = modules.prompt(QUERY)
    document_prompt = settings.document_prompt
    if document_prompt == "auto":
        document_prompt = modules.prompt(DOCUMENT)
    return modules.with_search_prompts(query_prompt, document_prompt)


def _default_modules(spec: ModelSpec) -> SentenceModules:
    """An encoder's tokens are averaged. In a language model, only the last token has seen the whole text."""
    pooling = "mean" if spec.family.is_encoder else "lasttoken"
    return SentenceModules(
        hidden_size=spec.hidden_size,
        pooling=(pooling,),
        max_length=spec.max_position_embeddings,
    )
