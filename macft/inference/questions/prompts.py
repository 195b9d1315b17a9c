"""Asks a model for one question about one sentence of a passage.

Naming the sentence spreads the questions over all of a passage's facts, which sampling alone does not. It comes last
in the prompt, so that the generator computes the instruction and the passage once for all of the passage's questions.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from macft.backends.decoding.sampling import Sampling
from macft.data.chat.conversations import read_conversation
from macft.data.chat.template import ChatTemplate, reads_variable
from macft.data.chat.template_choice import TemplateChoice
from macft.errors import MacftError
from macft.inference.generation.completions import TextCompletion
from macft.inference.questions.settings import MIN_PASSAGE_TOKENS, QuestionSettings
from macft.inference.session import InferenceSession
from macft.json_types import JsonObject
from macft.models.tokenization.spans import encode_as_plain_text
from macft.notices import notice

_INSTRUCTION = (
    "Write a quiz question about the given sentence of a passage, and its short answer. The question must name its "
    "subject, so that it makes sense without the passage. Take the answer from the passage, and write in the "
    "passage's language."
)
# The example is model-written, and its bridge is made up.
_EXAMPLE_PASSAGE = (
    "Passage: Orsk Bridge\n"
    "The Orsk Bridge was designed by Lena Marsh. It opened in 1931. It is closed in winter because of ice."
)
_EXAMPLES = (
    ("It opened in 1931.", "When did the Orsk Bridge open?", "1931"),
    ("The Orsk Bridge was designed by Lena Marsh.", "Who designed the Orsk Bridge?", "Lena Marsh"),
    ("It is closed in winter because of ice.", "Why is the Orsk Bridge closed in winter?", "because of ice"),
)
_SCHEMA = {
    "type": "object",
    "properties": {"question": {"type": "string"}, "answer": {"type": "string"}},
    "required": ["question", "answer"],
}
_LEAST_REASONING = {"enable_thinking": False, "thinking": False, "reasoning_effort": "low"}
_MAX_TOKENS = 128
_MAX_TOKENS_WITH_REASONING = 2048
_MIN_PASSAGE_TOKENS_BESIDE_EXAMPLE = 128
_MAX_SUBJECT_LENGTH = 160
# One unlikely token is enough to spoil a name or a number.
_MIN_P = 0.1


class Prompter:
    """Makes the completions that write questions: as a chat, or for a base model as a text to continue."""

    def __init__(self, session: InferenceSession, settings: QuestionSettings) -> None:
        self._session = session
        self._template: ChatTemplate | None = None
        if _can_chat(session):
            self._session = _with_least_reasoning(session)
            self._template = self._session.template
        self._instruction = f"{_INSTRUCTION} {settings.instructions}".strip()
        self._seed = settings.seed
        self.max_tokens = settings.max_tokens or self._default_max_tokens()
        self._sampling = Sampling(self.max_tokens, settings.temperature, schema=json.dumps(_SCHEMA), min_p=_MIN_P)

        self._has_example = True
        if self._room_for_passage() < min(settings.passage_tokens, _MIN_PASSAGE_TOKENS_BESIDE_EXAMPLE):
            self._has_example = False
        self.passage_tokens = min(settings.passage_tokens, self._room_for_passage())
        context = session.source.model.spec.max_position_embeddings
        if self.passage_tokens < MIN_PASSAGE_TOKENS:
            raise MacftError(
                f"This model's context of {context:,} tokens has no room for the instructions, a passage and a "
                "question. Choose a model with a longer one."
            )
        if self.passage_tokens < settings.passage_tokens:
            notice(f"Passages have at most {self.passage_tokens:,} tokens, to fit the model's context of {context:,}.")

    @property
    def identity(self) -> JsonObject:
        """All that shapes a prompt, apart from the passage. A rendered one would not do, since it may hold the date."""
        return {"template": self._template and self._template.text, "turns": self._turns("", "", "")}

    def completion(self, headings: Sequence[str], passage: str, sentence: str, number: int) -> TextCompletion:
        """Returns the completion for a passage's question of this `number`."""
        subject = " > ".join(headings)[-_MAX_SUBJECT_LENGTH:]
        prompt = self._tokenize(self._turns(subject, passage.strip(), sentence))
        # Two questions about one sentence have the same prompt, and so need different seeds.
        sampling = replace(self._sampling, seed=self._seed << 32 | number)
        return self._session.new_completion(prompt, sampling, opens_turn=self._template is not None)

    def reply_of(self, completion: TextCompletion) -> str:
        """Returns the JSON that the model wrote, without any reasoning."""
        return self._session.text_of(completion)

    def _turns(self, subject: str, passage: str, sentence: str) -> list[str]:
        """Returns the user's texts and the model's, by turns."""
        turns = []
        request = f"Passage: {subject}\n{passage}\n\nSentence: {sentence}"
        if not self._has_example:
            return [f'{self._instruction} Reply in JSON, with "question" and "answer".\n\n{request}']
        for example_sentence, question, answer in _EXAMPLES:
            turns += [f"Sentence: {example_sentence}", json.dumps({"question": question, "answer": answer})]
        turns[0] = f"{self._instruction}\n\n{_EXAMPLE_PASSAGE}\n\n{turns[0]}"
        return [*turns, request]

    def _tokenize(self, turns: list[str]) -> list[int]:
        if self._template:
            roles = ("user", "assistant")
            messages = [{"role": roles[index % 2], "content": turn} for index, turn in enumerate(turns)]
            return list(self._session.chat_tokens(read_conversation(messages)).ids)
        tokenizer = self._session.source.model.tokenizer
        tokens, _ = encode_as_plain_text(tokenizer, "".join(f"{turn}\n\n" for turn in turns))
        prefix, _ = tokenizer.special_prefix_and_suffix
        return prefix + tokens.tolist()

    def _default_max_tokens(self) -> int:
        template = self._template
        if not template:
            return _MAX_TOKENS
        may_reason = template.channels or (template.tags and not template.tags.leaves_closed(template.sample_prompt))
        return _MAX_TOKENS_WITH_REASONING if may_reason else _MAX_TOKENS

    def _room_for_passage(self) -> int:
        """A passage may be a single sentence, and is then in the prompt twice."""
        context = self._session.source.model.spec.max_position_embeddings
        fixed_tokens = len(self._tokenize(self._turns("", "", "")))
        return (context - fixed_tokens - min(self.max_tokens, _MAX_TOKENS)) // 2


def _can_chat(session: InferenceSession) -> bool:
    """A base model may ship its tuned sibling's template, which it has never seen."""
    template = session.template
    source = session.source
    if not template or template.setting == "raw":
        return False
    if source.chat_template or source.metadata.chat or template.setting != "model":
        return True
    return TemplateChoice(source.model, "auto").template.setting == "model"


def _with_least_reasoning(session: InferenceSession) -> InferenceSession:
    """Turns reasoning off or down, unless the user has set it. It would take many times a question's tokens."""
    assert session.template
    if session.data.settings().template_options.keys() & _LEAST_REASONING.keys():
        return session
    text = session.template.text
    options = {name: value for name, value in _LEAST_REASONING.items() if reads_variable(text, name)}
    return session.with_template_options(options)
