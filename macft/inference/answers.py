"""Completions as text, which a stop string can end."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice

from macft.backends.decoding.sampling import Sampling
from macft.data.chat.replies import open_ended
from macft.inference.generation import Completion, Generator, not_finite
from macft.models.tokenization.tokenizer import Tokenizer
from macft.notices import notice
from macft.runtime.engine import Engine


class Answer(Completion):
    """tokenizers' `DecodeStream` raises when a model writes bytes that are not UTF-8, which a model may."""

    def __init__(
        self, prompt: Sequence[int], stops: Collection[int], sampling: Sampling, tokenizer: Tokenizer, gap: str = ""
    ) -> None:
        """`gap` is the space that a chat template puts before an answer, which is not part of it."""
        super().__init__(prompt, stops, sampling)
        self._tokenizer, self._gap, self._whole = tokenizer, gap, ""
        self._window = tokenizer.decoding_context(self.tokens)
        self._shown = len(self._window)

    @property
    def text(self) -> str:
        """So far. What may turn out to be a stop string, or is only part of a character, is held back."""
        return self._whole if self.finish_reason else self._whole[: open_ended(self._whole, self.sampling.stop)]

    def add(self, token: int, context: int) -> None:
        super().add(token, context)
        self._window += [token] * (self.stop_token is None)
        before, text = (self._tokenizer.decode(part) for part in (self._window[: self._shown], self._window))
        if text.endswith("\ufffd") and not self.finish_reason:
            return
        if text.strip() != before.strip():
            del self._window[: self._shown]
        self._shown, known, piece = len(self._window), len(self._whole), text[len(before) :]
        self._whole += piece.removeprefix(self._gap)
        self._gap = "" if piece else self._gap
        found = [self._whole.find(stop, max(0, known - len(stop))) for stop in self.sampling.stop]
        if ends := [place for place in found if place >= 0]:
            self._whole, self.finish_reason = self._whole[: min(ends)], "stop"


def streamed(engine: Engine, answer: Answer) -> Iterator[str]:
    """Each new piece of text."""
    generator, sent = Generator(engine), 0
    generator.add(answer)
    while generator:
        generator.step()
        if piece := answer.text[sent:]:
            sent += len(piece)
            yield piece
    if _checked(engine, answer).finish_reason == "length" and len(answer.tokens) >= engine.architecture.context:
        notice("The answer has filled the model's context, and stops here.")


def in_order(engine: Engine, answers: Iterable[Answer]) -> Iterator[Answer]:
    """Each once it is finished, and all before it are."""
    generator, waiting, begun = Generator(engine), iter(answers), deque[Answer]()
    while True:
        for answer in islice(waiting, max(0, 2 * generator.room.most_rows - len(generator))):
            generator.add(answer)
            begun.append(answer)
        if not begun:
            return
        generator.step()
        while begun and begun[0].finish_reason:
            yield _checked(engine, begun.popleft())


def _checked(engine: Engine, answer: Answer) -> Answer:
    if answer.finish_reason == "error":
        raise not_finite(engine)
    return answer
