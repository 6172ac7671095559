"""The names under which a row has its images and its texts."""

from collections.abc import Sequence
from dataclasses import dataclass

_IMAGE_COLUMNS = ("file_name", "file_names", "image", "images")
_TEXT_COLUMNS = ("text", "caption", "captions")


@dataclass(frozen=True)
class Columns:
    """See `TextImageDataModule` for the settings. Each property has names in lower case."""

    image: str | None
    text: str | None
    class_names: Sequence[str] | None
    question: str | None = None
    answer: str = "answer"

    @property
    def images(self) -> tuple[str, ...]:
        return (self.image.casefold(),) if self.image else _IMAGE_COLUMNS

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.text.casefold(),) if self.text else _TEXT_COLUMNS

    @property
    def questions(self) -> tuple[str, ...]:
        return _with_plural(self.question) if self.question and self._reads_questions else ()

    @property
    def answers(self) -> tuple[str, ...]:
        return _with_plural(self.answer) if self.question and self._reads_questions else ()

    @property
    def all(self) -> tuple[str, ...]:
        return *self.images, *self.texts, *self.questions, *self.answers

    @property
    def _reads_questions(self) -> bool:
        """Not if the question or the answer is read as the caption."""
        return not {*_with_plural(self.question or ""), *_with_plural(self.answer)} & set(self.texts)


def _with_plural(name: str) -> tuple[str, str]:
    return name.casefold(), f"{name.casefold()}s"
