"""`Tokenizer`: transformers' tokenizer, with the few questions that macft asks of it.

A marker is a special token that a chat template writes, such as `<|im_end|>`.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import chain
from operator import add
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from macft.errors import MacftError, first_line
from macft.files import read_json
from macft.models.tokenization.loading import load_tokenizer, load_with_settings
from macft.models.tokenization.long_texts import LONG, encode_in_pieces

if TYPE_CHECKING:
    from tokenizers import AddedToken
    from transformers import PreTrainedConfig

MOST_CHARACTERS_PER_TOKEN = 64
"""A bound by which a text can be known to be too long without encoding it."""

_CONTEXT_TOKENS = 4  # These are enough for a decoder to get the next token's leading space right.
_MAX_BYTES_IN_A_CHARACTER = 4
_PIECES_AT_ONCE = 1024  # This bounds the memory of the library's encodings.
_REPLACEMENT_CHARACTER = "\ufffd"

# No token spans this. Digits come through any filter of a template unchanged, and a user cannot guess these.
_BREAK = f"{secrets.randbelow(10**30):030}"


class NewToken(NamedTuple):
    """A token to add to a vocabulary."""

    text: str
    is_special: bool


def as_plain_text(marker: str) -> str:
    """Returns a marker's text in a form that `encode_marked` spells out with ordinary tokens."""
    position = break_in_marker(marker)
    return marker[:position] + _BREAK + marker[position:]


def break_in_marker(marker: str) -> int:
    """Returns where to cut a marker's text so that it is none: before its first letter, where tokenizers cut anyway."""
    letter = re.search(r"(?<=\W)\w", marker)
    return letter.start() if letter else 1


class Tokenizer:
    """Encodes and decodes text, and knows a model's special tokens. `library` is transformers' tokenizer."""

    def __init__(
        self, folder: Path, config: PreTrainedConfig, model_folder: Path | None = None, settings: Path | None = None
    ) -> None:
        """Loads the tokenizer in `folder`, under the template and special tokens in `settings` if that is given.

        `folder` may be an adapter's, which lacks the model's stop tokens. Those are then read from `model_folder`.
        """
        if settings:
            self.library = load_with_settings(folder, settings, config)
        else:
            self.library = load_tokenizer(folder, config)
        # Whether `end_with` has replaced the end token that the files name.
        self.has_other_end = False
        self._folders = [folder]
        if model_folder and model_folder != folder:
            self._folders.append(model_folder)
        self._full_config = config
        self._text_config = config.get_text_config()
        self._backend = self.library.backend_tokenizer

    # Encoding.

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's tokens, with no special tokens added."""
        if max(map(len, texts), default=0) <= LONG:
            return self._encode_batch(texts)
        short_encodings = iter(self._encode_batch([text for text in texts if len(text) <= LONG]))
        encodings = []
        for text in texts:
            if len(text) <= LONG:
                encodings.append(next(short_encodings))
            else:
                encodings.append(encode_in_pieces(text, self._encode_batch))
        return encodings

    def encode_marked(self, texts: Sequence[str]) -> list[list[int]]:
        """Does what `encode` does, for rendered chats. A piece between markers that recurs is encoded only once."""
        pieces_by_text = [self._cut_before_markers(text) for text in texts]
        distinct_pieces = list(dict.fromkeys(chain.from_iterable(pieces_by_text)))
        unbroken_pieces = [piece for piece in distinct_pieces if _BREAK not in piece]
        tokens_by_piece = dict(zip(unbroken_pieces, self.encode(unbroken_pieces)))
        for piece in distinct_pieces:
            if piece not in tokens_by_piece:
                tokens_by_piece[piece] = self._encode_with_breaks(piece)

        encodings = []
        for pieces in pieces_by_text:
            tokens: list[int] = []
            for piece in pieces:
                tokens += tokens_by_piece[piece]
            encodings.append(tokens)
        return encodings

    def encode_inside(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's tokens as a part of a longer text, without the space that some tokenizers begin with."""
        # After a line break, a tokenizer does not add that space.
        line_break = self._encode_batch(["\n"])[0]
        after_line_break = self.encode(["\n" + text for text in texts])
        encodings = []
        for text, tokens in zip(texts, after_line_break):
            if tokens[: len(line_break)] == line_break:
                encodings.append(tokens[len(line_break) :])
            else:  # The line break has merged with the text.
                encodings.append(self.encode([text])[0])
        return encodings

    def encode_with_spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns a text's tokens, and the start and end of the characters that each stands for."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def from_last_marker(self, text: str) -> str:
        """Returns the end of a text, such that no token before it can change when more is added."""
        return self._cut_before_markers(text)[-1]

    def token_ids(self, texts: Sequence[str]) -> list[int | None]:
        """Returns for each text the one token that stands for it, or None if there is none."""
        added_tokens = self._backend.get_added_tokens_decoder()
        added_ids = {token.content: token_id for token_id, token in added_tokens.items()}
        token_ids: list[int | None] = []
        for text, tokens in zip(texts, self.encode_inside(texts)):
            if text in added_ids:
                token_ids.append(added_ids[text])
            elif len(tokens) == 1 and tokens[0] not in added_tokens:  # The token for unknown words is an added one.
                token_ids.append(tokens[0])
            else:
                token_ids.append(None)
        return token_ids

    def _encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _encode_with_breaks(self, text: str) -> list[int]:
        """Encodes a text that holds the breaks of `as_plain_text`, one part at a time."""
        first, *others = text.split(_BREAK)
        tokens = self.encode([first])[0]
        for start in range(0, len(others), _PIECES_AT_ONCE):
            tokens += chain.from_iterable(self.encode_inside(others[start : start + _PIECES_AT_ONCE]))
        return tokens

    def _cut_before_markers(self, text: str) -> list[str]:
        """Cuts a text into pieces, of which each but the first begins with a marker."""
        parts = self._cutting_markers.split(text)  # Splitting at a lookahead would take twice as long.
        markers = parts[1::2]
        after_markers = parts[2::2]
        return [parts[0], *map(add, markers, after_markers)]

    @cached_property
    def _cutting_markers(self) -> re.Pattern[str]:
        """Matches the special tokens before which the tokenizer is sure to cut a text, whatever comes before."""
        added_tokens = self._added_tokens
        # A marker that occurs inside a longer added token may be a part of that.
        tails = "\0".join(token.content[1:] for token in added_tokens)
        markers = []
        for token in added_tokens:
            depends_on_neighbours = token.lstrip or token.normalized or token.single_word
            if token.special and not depends_on_neighbours and token.content not in tails:
                markers.append(token.content)
        return re.compile(f"({_any_of(markers)})")

    # Decoding.

    def decode(self, tokens: Sequence[int], *, markers: bool = True) -> str:
        """Returns the tokens' text. Special tokens are left out unless `markers` is set."""
        return str(self._backend.decode(list(tokens), skip_special_tokens=not markers))

    def decoding_context(self, tokens: Sequence[int]) -> list[int]:
        """Returns the last few tokens, after which what follows decodes as it does after all of them.

        They begin with a complete character. One stray byte token would turn all the byte tokens after it into U+FFFD.
        """
        for count in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + _MAX_BYTES_IN_A_CHARACTER):
            if not self.decode(tokens[-count:]).startswith(_REPLACEMENT_CHARACTER):
                return list(tokens[-count:])
        return list(tokens[-_CONTEXT_TOKENS:])

    def decode_after(self, before: Sequence[int], tokens: Sequence[int]) -> str:
        """Returns the text that `tokens` add after `before`, with any space that they begin with."""
        context = self.decoding_context(before)
        context_text = self.decode(context)
        return self.decode([*context, *tokens])[len(context_text) :]

    # Special tokens.

    @cached_property
    def special_prefix_and_suffix(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and those that it puts after."""
        encoding = self._backend.encode("a")
        text_positions = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        if not text_positions:
            return encoding.ids, []
        return encoding.ids[: text_positions[0]], encoding.ids[text_positions[-1] + 1 :]

    @cached_property
    def eos(self) -> int:
        """The id of the end-of-sequence token."""
        if self.library.eos_token_id is None:
            raise MacftError("This tokenizer has no end-of-sequence token, so the model could never learn to stop.")
        return int(self.library.eos_token_id)

    @cached_property
    def eos_text(self) -> str:
        """The text of the end-of-sequence token, which is empty if there is none."""
        return str(self.library.eos_token or "")

    @cached_property
    def pad(self) -> int:
        """The pad id that transformers will need, to find a classifier's last token in a batch."""
        config_pad = getattr(self._text_config, "pad_token_id", None)
        for token in (self.library.pad_token_id, config_pad, self.library.eos_token_id):
            if token is not None and token >= 0:
                return int(token)
        return 0

    @cached_property
    def model_stops(self) -> set[int]:
        """The tokens at which the model's tokenizer and configs end generation."""
        return {*_as_id_list(self.library.eos_token_id), *self.config_stops, *self.generation_stops}

    @property
    def config_stops(self) -> list[int]:
        """The end tokens that config.json names."""
        stops = []
        for config in (self._text_config, self._full_config):
            stops += _as_id_list(getattr(config, "eos_token_id", None))
        return stops

    @property
    def generation_stops(self) -> list[int]:
        """The end tokens that generation_config.json names."""
        stops = []
        for folder in self._folders:
            path = folder / "generation_config.json"
            if path.is_file():
                stops += _as_id_list(read_json(path).get("eos_token_id"))
        return stops

    @cached_property
    def stop_texts(self) -> set[str]:
        """The texts of those `model_stops` that are added tokens."""
        added_tokens = self._backend.get_added_tokens_decoder()
        return {added_tokens[token].content for token in self.model_stops if token in added_tokens}

    @cached_property
    def special_texts(self) -> set[str]:
        """The texts of the special tokens."""
        return {token.content for token in self._added_tokens if token.special}

    @property
    def added_texts(self) -> set[str]:
        """The texts of the added tokens, whether they are special or not."""
        return {token.content for token in self._added_tokens}

    @cached_property
    def ending_markers(self) -> re.Pattern[str]:
        """Matches any token that could end a turn."""
        return self.matcher(self.special_texts | self.stop_texts)

    @staticmethod
    def matcher(texts: Iterable[str]) -> re.Pattern[str]:
        """Returns a pattern that matches any of these texts, and the longest where several begin at one place."""
        return _cached_matcher(frozenset(texts))

    @property
    def _added_tokens(self) -> list[AddedToken]:
        return list(self._backend.get_added_tokens_decoder().values())

    # Changing and saving.

    def add(self, tokens: Sequence[tuple[str, bool]]) -> None:
        """Adds tokens, each as its text and whether it is special. A text that is a token already is left as it is."""
        from tokenizers import AddedToken

        if not tokens:
            return
        existing_ids = self.token_ids([text for text, _ in tokens])
        new_tokens = []
        for (text, is_special), existing_id in zip(tokens, existing_ids):
            if existing_id is None:
                new_tokens.append(AddedToken(text, normalized=False, special=is_special))
        # They go in one call, since each call builds the tokenizer's matcher anew.
        self.library.add_tokens(new_tokens)
        self._forget("special_texts", "ending_markers", "stop_texts", "_cutting_markers")

    def use_processors_template(self, folder: Path) -> None:
        """Takes the chat template that a processor once saved apart, if the tokenizer has none that knows images."""
        path = folder / "chat_template.json"
        if "image" not in str(self.library.chat_template) and path.is_file():
            template = read_json(path).get("chat_template")
            if isinstance(template, str):
                self.library.chat_template = template

    def end_with(self, token: int) -> None:
        """Makes this the end-of-sequence token, also in what `save` writes."""
        self.library.eos_token_id = token
        self.has_other_end = True
        self._forget("eos", "eos_text", "model_stops", "stop_texts", "ending_markers")

    def save(self, folder: Path, chat_template: str | None, pad: int | None = None) -> None:
        """Writes the tokenizer's files, with another chat template and pad token if those are given."""
        earlier_template = self.library.chat_template
        earlier_pad_token = self.library.pad_token
        self.library.chat_template = chat_template or earlier_template
        if pad is not None:
            self.library.pad_token_id = pad
        try:
            self.library.save_pretrained(folder)
        except Exception as error:
            # The tokenizers library reports a failed write, such as on a full disk, as a bare Exception. An error of
            # any other class says what it is, and must not pass for a fault of the disk.
            if type(error) is not Exception:
                raise
            raise OSError(first_line(error)) from error
        finally:
            self.library.chat_template = earlier_template
            self.library.pad_token = earlier_pad_token

    @contextmanager
    def set_up_for_pairs(self, max_length: int | None) -> Iterator[None]:
        """Within the block, `save` writes what makes sentence-transformers' `CrossEncoder` join pairs as macft does.

        It would put a pair through any chat template, and it truncates at the tokenizer's own limit.
        """
        earlier_template = self.library.chat_template
        earlier_max_length = self.library.model_max_length
        self.library.chat_template = None
        self.library.model_max_length = max_length or earlier_max_length
        try:
            yield
        finally:
            self.library.chat_template = earlier_template
            self.library.model_max_length = earlier_max_length

    def _forget(self, *cached_properties: str) -> None:
        for name in cached_properties:
            vars(self).pop(name, None)


@lru_cache(64)
def _cached_matcher(texts: frozenset[str]) -> re.Pattern[str]:
    return re.compile(_any_of(texts))


def _as_id_list(token_ids: int | list[int | None] | None) -> list[int]:
    """Returns a config's `eos_token_id`, which may be one id, several or none, as a list."""
    if not isinstance(token_ids, list):
        token_ids = [token_ids]
    return [int(token) for token in token_ids if token is not None]


def _any_of(texts: Iterable[str]) -> str:
    """Returns a regular expression for any of the texts. With no texts, it matches nothing."""
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"
