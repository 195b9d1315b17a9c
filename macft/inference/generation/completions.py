"""One prompt's completion while it is being generated, as tokens and as text."""

import secrets
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from macft.backends.decoding.log_probs import TokenLogProbs
from macft.backends.decoding.logit_edits import RowState
from macft.backends.decoding.sampling import Sampling
from macft.data.batching.image_inputs import SequenceImages
from macft.data.chat.replies import partial_match_start
from macft.data.images.record import is_image_key
from macft.models.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from macft.inference.structured.constraint import Constraint

_INCOMPLETE_CHARACTER = "\ufffd"  # What a tokenizer decodes the first bytes of a character to.


class Completion:
    """A prompt and the tokens generated for it so far.

    It is under way until it has a `finish_reason`. Anyone may set one, to cancel it.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        stop_tokens: Collection[int],
        sampling: Sampling,
        images: SequenceImages | None = None,
    ) -> None:
        self.prompt = np.array(prompt, np.int32)
        self.images = images
        self.prompt_keys = self.prompt if images is None else images.keys
        """What identifies each of the prompt's inputs. Two images have the same token ids, and different keys."""
        # A row's last prompt token is decoded like a generated one, from its id.
        assert len(self.prompt_keys) == len(prompt) and not is_image_key(self.prompt_keys[-1:]).any()
        self.prompt_length = len(prompt)
        self.tokens = list(prompt)
        """The prompt, and then the generated tokens. A stop token is not among them."""
        self.sampling = sampling
        self.stop_token: int | None = None
        """The one that ended it, if one did."""
        self.finish_reason: str | None = None
        """The generator sets `stop`, `length`, or `error` if the logits were not finite or the grammar has failed."""
        self.constraint: Constraint | None = None
        """Holds it to a grammar. It may be set until the first token."""
        self.grammar_failure: str | None = None
        self.log_probs: list[TokenLogProbs] = []
        """One for each sampled token, if `sampling` asks for them."""
        self._stop_tokens = stop_tokens
        self._seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        # With the prompt in the seed, the rows of a file do not all get the same noise.
        self._prompt_hash = zlib.crc32(self.prompt_keys.data)

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def row_state(self) -> RowState:
        mask = self.constraint.mask if self.constraint else None
        return RowState(self.sampling, self.tokens, self.prompt_length, mask)

    @property
    def can_be_drafted(self) -> bool:
        """Whether several of its tokens can be sampled in one pass, which needs no work on the host between them."""
        return not self.constraint and not self.sampling.has_penalties and self.sampling.top_log_probs is None

    def noise_seed(self, ahead: int = 0) -> list[int]:
        """Returns the seed for sampling the next token, or the token that is `ahead` positions after that."""
        return [self._seed, self._prompt_hash, len(self.tokens) + ahead]

    def add(self, token: int, context_length: int) -> None:
        """Appends a sampled token, and finishes at a stop token, at `max_tokens` or at the model's context length."""
        if self.constraint:
            self.grammar_failure = self.constraint.consume(token)
            if self.grammar_failure:
                self.finish_reason = "error"
                return
        if token in self._stop_tokens:
            self.stop_token = token
            self.finish_reason = "stop"
            return
        self.tokens.append(token)
        if len(self.tokens) >= min(context_length, self.prompt_length + self.sampling.max_tokens):
            self.finish_reason = "length"


class TextCompletion(Completion):
    """A completion that is detokenized as it grows, so that it can be streamed and can end at a stop string.

    It does not use tokenizers' `DecodeStream`, which raises when a model generates bytes that are not UTF-8.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        stop_tokens: Collection[int],
        sampling: Sampling,
        tokenizer: Tokenizer,
        template_space: str = "",
        images: SequenceImages | None = None,
    ) -> None:
        """`template_space` is what the chat template puts before a reply. It is left out of the text."""
        super().__init__(prompt, stop_tokens, sampling, images)
        self._tokenizer = tokenizer
        self._template_space = template_space
        self.may_stop_after: Callable[[str], bool] | None = None
        """Tells whether a stop string that follows this text ends the completion. Without it, every one does."""
        self._text = ""
        # A token's text depends on the tokens before it, so each is decoded together with a few of those.
        self._window = tokenizer.decoding_context(self.tokens)
        self._decoded_count = len(self._window)
        """How many of the window's tokens have had their text taken."""

    @property
    def text(self) -> str:
        """The text so far, without an incomplete character or an ending that may yet become a stop string."""
        if self.finish_reason:
            return self._text
        return self._text[: partial_match_start(self._text, self.sampling.stop)]

    def add(self, token: int, context_length: int) -> None:
        super().add(token, context_length)
        if self.grammar_failure:
            return
        if self.stop_token is None:
            self._window.append(token)
        new_text = self._take_new_text()
        if not new_text:
            return
        searched_length = len(self._text)
        self._text += new_text.removeprefix(self._template_space)
        self._template_space = ""
        self._cut_at_stop_string(searched_length)

    def _take_new_text(self) -> str:
        """Returns the text that the window has gained, or none while it ends in an incomplete character."""
        old_text = self._tokenizer.decode(self._window[: self._decoded_count])
        window_text = self._tokenizer.decode(self._window)
        if window_text.endswith(_INCOMPLETE_CHARACTER) and not self.finish_reason:
            return ""
        # A decoder may strip white space at its start, so the window moves on only to tokens that have more than that.
        if window_text.strip() != old_text.strip():
            del self._window[: self._decoded_count]
        self._decoded_count = len(self._window)
        return window_text[len(old_text) :]

    def _cut_at_stop_string(self, searched_length: int) -> None:
        """Finishes before the first stop string. None lies wholly within the first `searched_length` characters."""
        starts = []
        for stop in self.sampling.stop:
            start = self._text.find(stop, max(0, searched_length - len(stop) + 1))
            while start >= 0 and self.may_stop_after and not self.may_stop_after(self._text[:start]):
                start = self._text.find(stop, start + 1)
            if start >= 0:
                starts.append(start)
        if starts:
            self._text = self._text[: min(starts)]
            self.finish_reason = "stop"
