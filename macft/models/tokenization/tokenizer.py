"""A model's tokenizer, with the few questions that macft asks of it."""

import re
import secrets
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from operator import add
from pathlib import Path
from typing import Any

from macft.errors import MacftError, first_line
from macft.files import read_json
from macft.models.tokenization.loading import load_tokenizer, load_with_settings
from macft.models.tokenization.long_texts import LONG, encode_in_pieces

MOST_CHARACTERS_PER_TOKEN = 64
_CONTEXT_TOKENS = 4
_MOST_BYTES_IN_A_CHARACTER = 4

# No token spans this. Digits come through any filter of a template unchanged, and a user cannot guess these.
_BREAK = f"{secrets.randbelow(10**30):030}"


def as_plain_text(marker: str) -> str:
    """Makes `encode_marked` spell it out. The break is where tokenizers cut anyway, before its first letter."""
    letter = re.search(r"(?<=\W)\w", marker)
    at = letter.start() if letter else 1
    return marker[:at] + _BREAK + marker[at:]


class Tokenizer:
    def __init__(
        self, folder: Path, config: Any, model_folder: Path | None = None, settings: Path | None = None
    ) -> None:
        """`folder` may be an adapter's, which has the tokenizer and not the model's stop tokens."""
        self.library = load_with_settings(folder, settings, config) if settings else load_tokenizer(folder, config)
        self.has_other_end = False
        self._folders = {folder, model_folder or folder}
        self._config, self._whole_config = config.get_text_config(), config
        self._backend = self.library.backend_tokenizer

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's tokens, with nothing added."""
        if max(map(len, texts), default=0) <= LONG:
            return self._encode(texts)
        short = iter(self._encode([text for text in texts if len(text) <= LONG]))
        return [next(short) if len(text) <= LONG else encode_in_pieces(text, self._encode) for text in texts]

    def encode_marked(self, texts: Sequence[str]) -> list[list[int]]:
        """The same as `encode`, for rendered chats: what lies between special tokens is encoded once."""
        pieces = [self._cut_before_markers(text) for text in texts]
        distinct = list(dict.fromkeys(chain.from_iterable(pieces)))
        whole = [piece for piece in distinct if _BREAK not in piece]
        known = dict(zip(whole, self.encode(whole)))
        known |= {piece: self._encode_broken(piece) for piece in distinct if piece not in known}
        return [list(chain.from_iterable(map(known.__getitem__, parts))) for parts in pieces]

    def encode_inside(self, texts: Sequence[str]) -> list[list[int]]:
        """As parts of a longer text. After a line break, a tokenizer does not add the space that it starts one with."""
        anchor = self._encode(["\n"])[0]
        return [
            found[len(anchor) :] if found[: len(anchor)] == anchor else self.encode([text])[0]
            for text, found in zip(texts, self.encode(["\n" + text for text in texts]))
        ]

    def from_last_marker(self, text: str) -> str:
        """The end of a text, such that no token before it can change when more is added."""
        return self._cut_before_markers(text)[-1]

    def encode_with_spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The tokens, and the characters that each stands for."""
        found = self._backend.encode(text, add_special_tokens=False)
        return found.ids, found.offsets

    def decode(self, tokens: Sequence[int], *, markers: bool = True) -> str:
        return str(self._backend.decode(list(tokens), skip_special_tokens=not markers))

    def decoding_context(self, tokens: Sequence[int]) -> list[int]:
        """The last few tokens, after which what follows decodes as it does after all of them.

        They begin with a whole character. One stray byte token would turn all the byte tokens after it into U+FFFD.
        """
        for count in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + _MOST_BYTES_IN_A_CHARACTER):
            if not self.decode(tokens[-count:]).startswith("\ufffd"):
                return list(tokens[-count:])
        return list(tokens[-_CONTEXT_TOKENS:])

    def decode_after(self, before: Sequence[int], tokens: Sequence[int]) -> str:
        """The text that these tokens add, with any space that they begin with."""
        context = self.decoding_context(before)
        return self.decode([*context, *tokens])[len(self.decode(context)) :]

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        found = self._backend.encode("a")
        inside = [index for index, sequence in enumerate(found.sequence_ids) if sequence is not None]
        return (found.ids[: inside[0]], found.ids[inside[-1] + 1 :]) if inside else (found.ids, [])

    @cached_property
    def eos(self) -> int:
        if self.library.eos_token_id is None:
            raise MacftError("This tokenizer has no end-of-sequence token, so the model could never learn to stop.")
        return int(self.library.eos_token_id)

    @cached_property
    def eos_text(self) -> str:
        return str(self.library.eos_token or "")

    @cached_property
    def pad(self) -> int:
        """The pad id that transformers will need, to find a classifier's last token in a batch."""
        candidates = (
            self.library.pad_token_id,
            getattr(self._config, "pad_token_id", None),
            self.library.eos_token_id,
            0,
        )
        return next(int(token) for token in candidates if token is not None and token >= 0)

    @cached_property
    def model_stops(self) -> set[int]:
        """The tokens at which the model's own configs end generation."""
        return {*_listed([self.library.eos_token_id]), *self.config_stops, *self.generation_stops}

    @property
    def config_stops(self) -> list[int]:
        return _listed(getattr(config, "eos_token_id", None) for config in (self._config, self._whole_config))

    @property
    def generation_stops(self) -> list[int]:
        paths = [folder / "generation_config.json" for folder in self._folders]
        return _listed(read_json(path).get("eos_token_id") for path in paths if path.is_file())

    @cached_property
    def stop_texts(self) -> set[str]:
        """Of those `model_stops` that are markers."""
        added = self._backend.get_added_tokens_decoder()
        return {added[token].content for token in self.model_stops if token in added}

    @cached_property
    def special_texts(self) -> set[str]:
        return {token.content for token in self._added if token.special}

    @property
    def added_texts(self) -> set[str]:
        return {token.content for token in self._added}

    @cached_property
    def ending_markers(self) -> re.Pattern[str]:
        """Matches any token that could end a turn."""
        return self.matcher(self.special_texts | self.stop_texts)

    @staticmethod
    def matcher(texts: Iterable[str]) -> re.Pattern[str]:
        return _matcher(frozenset(texts))

    def token_ids(self, texts: Sequence[str]) -> list[int | None]:
        """For each text, the one token that stands for it, if there is one."""
        added = self._backend.get_added_tokens_decoder()
        ids = {token.content: index for index, token in added.items()}
        spelled = self.encode_inside(texts)
        is_single = [len(tokens) == 1 and tokens[0] not in added for tokens in spelled]  # An unknown word is not.
        return [ids.get(text, tokens[0] if single else None) for text, tokens, single in zip(texts, spelled, is_single)]

    def add(self, tokens: Sequence[tuple[str, bool]]) -> None:
        """Each text with whether it is special. One that is a token already is left as it is."""
        from tokenizers import AddedToken

        if not tokens:
            return
        known = self.token_ids([text for text, _ in tokens])
        new = [token for token, token_id in zip(tokens, known) if token_id is None]
        # In one call, since each call builds the tokenizer's matcher anew.
        self.library.add_tokens([AddedToken(text, normalized=False, special=is_special) for text, is_special in new])
        for name in ("special_texts", "ending_markers", "stop_texts", "_sure_markers"):
            vars(self).pop(name, None)

    def end_with(self, token: int) -> None:
        """Makes it the end token, also in what `save` writes."""
        self.library.eos_token_id, self.has_other_end = token, True
        for name in ("eos", "eos_text", "model_stops", "stop_texts", "ending_markers"):
            vars(self).pop(name, None)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [found.ids for found in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _encode_broken(self, text: str) -> list[int]:
        first, *others = text.split(_BREAK)
        tokens = self.encode([first])[0]
        for start in range(0, len(others), 1024):
            tokens += chain.from_iterable(self.encode_inside(others[start : start + 1024]))
        return tokens

    def _cut_before_markers(self, text: str) -> list[str]:
        parts = self._sure_markers.split(text)  # Splitting at a lookahead would take twice as long.
        return [parts[0], *map(add, parts[1::2], parts[2::2])]

    @cached_property
    def _sure_markers(self) -> re.Pattern[str]:
        """The special tokens before which the tokenizer is sure to cut a text, whatever comes before."""
        longer = "\0".join(token.content[1:] for token in self._added)
        is_sure = [t for t in self._added if t.special and not (t.lstrip or t.normalized or t.single_word)]
        return re.compile(f"({_any_of(token.content for token in is_sure if token.content not in longer)})")

    @property
    def _added(self) -> list[Any]:
        return list(self._backend.get_added_tokens_decoder().values())

    def save(self, folder: Path, chat_template: str | None, pad: int | None = None) -> None:
        before = self.library.chat_template, self.library.pad_token
        self.library.chat_template = chat_template or before[0]
        if pad is not None:
            self.library.pad_token_id = pad
        try:
            self.library.save_pretrained(folder)
        except Exception as error:  # The tokenizers library reports a full disk as a bare Exception.
            raise OSError(first_line(error)) from error
        finally:
            self.library.chat_template, self.library.pad_token = before


@lru_cache(64)
def _matcher(texts: frozenset[str]) -> re.Pattern[str]:
    return re.compile(_any_of(texts))


def _listed(entries: Iterable[Any]) -> list[int]:
    tokens = [token for entry in entries for token in (entry if isinstance(entry, list) else [entry])]
    return [int(token) for token in tokens if token is not None]


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
