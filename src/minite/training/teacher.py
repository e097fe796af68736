"""The teacher of on-policy distillation, which scores the very ids that the student drew."""

from typing import Any

from minite.data.prompts import load_tokenizer
from minite.model import Model
from minite.runs.sources import Source
from minite.support.errors import InputError
from minite.training.config import TeacherOptions


def load_teacher(options: TeacherOptions, student: Model) -> Model | None:
    """Every rank holds it whole, without masters."""
    if not options.path:
        return None
    folder = Source.find(options.path).folder
    if difference := _difference(load_tokenizer(student.folder), load_tokenizer(folder)):
        raise _other_vocabulary(options, difference)
    teacher = Model.from_pretrained(folder, options.recipe, student.device, masters=False)
    # Heads are padded past the tokenizer's ids, and the student may draw any of its own rows.
    ours, theirs = student.config.vocab_size, teacher.config.vocab_size
    if theirs < ours:
        raise _other_vocabulary(options, f"its head has {theirs} ids, not {ours}")
    return teacher


def _other_vocabulary(options: TeacherOptions, difference: str) -> InputError:
    return InputError(
        f"teacher.path={options.path} has another vocabulary than the student: {difference}. "
        "Choose a teacher with the same tokenizer."
    )


def _difference(student: Any, teacher: Any) -> str:
    """The first of the student's tokens that the teacher reads otherwise, if there is one."""
    theirs = teacher.get_vocab()
    for token, index in sorted(student.get_vocab().items(), key=lambda item: item[1]):
        if theirs.get(token) != index:
            found = f"id {theirs[token]}" if token in theirs else "no id"
            return f"it gives the token {token!r:.40} {found}, not {index}"
    return ""
