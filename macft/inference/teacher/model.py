"""Opens a teacher, and refuses one that the student cannot learn from."""

from macft.adapters.source import Source, open_source
from macft.data.chat.template import ChatTemplate
from macft.data.chat.template_choice import TemplateChoice, has_chat_template
from macft.data.examples import Examples
from macft.errors import MacftError, counted, listing
from macft.models.base import BaseModel
from macft.models.tokenization.loading import has_tokenizer
from macft.notices import notice

# Models with one tokenizer may pad their heads differently: Qwen2.5's have 151,936 rows or 152,064.
_MAX_PADDING = 1024
_MAX_TOKENS_LISTED = 3
_USE_SFT = (
    "To learn from its answers instead, write them with `macft generate TEACHER --data FILE --out answers.jsonl`, "
    "and train on those with task=sft data.completion_column=text."
)


def open_teacher(name: str, student: BaseModel) -> Source:
    """Opens a model, a run or an adapter as this student's teacher. No weights are downloaded."""
    try:
        teacher = open_source(name)
    except MacftError as error:
        raise MacftError(f"teacher: {error}") from None
    if not teacher.has_lm_head:
        raise MacftError(f"The teacher, {name}, is a classifier or an encoder. It must be a model that writes text.")
    difference = _vocabulary_difference(teacher.model, student)
    if difference:
        raise MacftError(f"The teacher has another vocabulary than the model: {difference} {_USE_SFT}")
    return teacher


def _vocabulary_difference(teacher: BaseModel, student: BaseModel) -> str | None:
    """Says in a sentence or two how the vocabularies differ, if they do. A head's padding is no part of either."""
    if not has_tokenizer(student.tokenizer_folder):  # Only a plan can be made for it.
        teacher_size = teacher.spec.vocab_size
        student_size = student.spec.vocab_size
        if abs(teacher_size - student_size) <= _MAX_PADDING:
            return None
        return f"it has {teacher_size:,} tokens, and the model {student_size:,}."

    teacher_tokens = set(teacher.tokenizer.library.get_vocab().items())
    student_tokens = set(student.tokenizer.library.get_vocab().items())
    only_teachers = _texts_by_id(teacher_tokens - student_tokens)
    only_students = _texts_by_id(student_tokens - teacher_tokens)
    if only_teachers and only_students:
        return (
            f"it has {len(teacher_tokens):,} tokens and the model {len(student_tokens):,}, "
            f"and they agree on {len(teacher_tokens & student_tokens):,}."
        )
    if only_teachers:
        return f"it also has {_described(only_teachers)}. new_tokens can add the same to the model, in that order."
    if only_students:
        return f"it lacks {_described(only_students)}. A teacher that was tuned with the same new_tokens has them."
    return None


def _texts_by_id(tokens: set[tuple[str, int]]) -> list[str]:
    return [text for text, _ in sorted(tokens, key=lambda token: token[1])]


def _described(texts: list[str]) -> str:
    return f"{counted(len(texts), 'token')}, {listing([repr(text[:30]) for text in texts], _MAX_TOKENS_LISTED)}"


def check_context(teacher: Source, examples: Examples) -> None:
    """Refuses examples that are longer than the teacher can read."""
    context = teacher.model.spec.max_position_embeddings
    longest = int(examples.lengths.max())
    if longest > context:
        raise MacftError(
            f"The longest example has {longest:,} tokens, and the teacher's context is {context:,}. "
            f"Set data.max_length={context}."
        )


def warn_of_other_template(teacher: Source, template: ChatTemplate, students_choice: TemplateChoice) -> None:
    """Says so if the teacher would frame a chat otherwise than the student's `template`, in which it reads them."""
    if not has_chat_template(teacher):
        return
    choice = TemplateChoice(teacher.model, "auto", students_choice.all_options, students_choice.today)
    if choice.template.setting == "model" and choice.template.sample_prompt != template.sample_prompt:
        notice(
            "The teacher reads the chats in the model's template, which differs from its own, and may answer worse "
            "for that. To give both the teacher's, set data.chat_template to a file that holds it."
        )
