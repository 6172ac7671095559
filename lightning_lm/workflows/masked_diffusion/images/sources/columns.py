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
    def question_and_answer(self) -> tuple[str, ...]:
        """Both names, or neither if one of the two is read as the caption."""
        names = (self.question.casefold(), self.answer.casefold()) if self.question else ()
        return () if set(names) & set(self.texts) else names

    @property
    def all(self) -> tuple[str, ...]:
        return *self.images, *self.texts, *self.question_and_answer
