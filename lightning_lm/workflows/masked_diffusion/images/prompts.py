"""A prompt of given texts, given images and gaps: as a row of tokens with masks, and back once the masks are filled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_lm.data import tokenizers
from lightning_lm.data.images import ImageLike
from lightning_lm.errors import UserError
from lightning_lm.workflows.masked_diffusion.images.pictures import ImageSetup
from lightning_lm.workflows.masked_diffusion.images.rows import IMAGE, TEXT, SampleKinds
from lightning_lm.workflows.masked_diffusion.prompts import MASK_TEXT, tokens_with_masks


@dataclass(frozen=True)
class TextGap:
    """A text for the model to write, in a prompt of `fill`. After a given text it continues or answers that text."""


@dataclass(frozen=True)
class ImageGap:
    """An image for the model to draw, in a prompt of `fill`.

    Args:
        image: An image to repaint. Give both it and `mask`, or neither.
        mask: An image that is white where `image` is to be drawn anew.
    """

    image: ImageLike = None
    mask: ImageLike = None


class Tokens(NamedTuple):
    """A given text that is already encoded."""

    ids: list[int]


# A `str` is a text, so an image's file is given as a `Path`.
Prompt = Sequence[str | TextGap | ImageGap | ImageLike]


class Template(NamedTuple):
    tokens: list[int]
    kind: str  # A letter for each text and each image of the row.
    spans: list[slice]  # Where each part of the prompt is.


def template_of(prompt: Prompt, setup: ImageSetup, tokenizer: Any, mask_id: int) -> Template:
    if not isinstance(prompt, list | tuple) or not prompt:
        raise UserError("prompt: expected a list of texts, images and gaps, such as [image, 'what is it?', TextGap()].")
    if any(part is TextGap or part is ImageGap for part in prompt):
        raise UserError("A gap in a prompt needs its brackets: write TextGap() or ImageGap().")
    parts, slots = _arranged(list(prompt), setup.kinds)
    tokens: list[int] = []
    spans = {}
    for slot in slots:
        start, own = len(tokens), [parts[number] for number in slot]
        if _is_text(own[0]):
            pieces = _text_pieces(own, setup, tokenizer, mask_id)
        else:
            pieces = [_image_ids(own[0], setup, mask_id)]
        for number, piece in zip(slot, pieces, strict=True):
            spans[number] = slice(start, start + len(piece))
            start += len(piece)
            tokens += piece
    return Template(tokens, _kind(parts, slots), [spans[number] for number in range(len(prompt))])


def has_image_gap(prompt: Prompt) -> bool:
    return any(isinstance(part, ImageGap) for part in prompt)


def filled_text(part: Any, tokens: list[int], setup: ImageSetup, tokenizer: Any) -> str:
    """Return what a text or a gap of a prompt has become, given the tokens of its span."""
    if isinstance(part, str) and MASK_TEXT not in part:
        return part
    end = setup.layout.end
    if isinstance(part, str):  # Its words stay, even after a mask that has become the end token.
        tokens = [token for token in tokens if token != end]
    return tokenizers.decode(tokenizer, tokens[: tokens.index(end)] if end in tokens else tokens).strip()


def _is_text(part: Any) -> bool:
    return isinstance(part, str | Tokens | TextGap)


def _kind(parts: list[Any], slots: list[list[int]]) -> str:
    return "".join(TEXT if _is_text(parts[slot[0]]) else IMAGE for slot in slots)


def _arranged(parts: list[Any], trained: SampleKinds) -> tuple[list[Any], list[list[int]]]:
    """Return the parts, and their numbers for each text and image of a row like those of training.

    To a model that has only seen pairs, an image or a text alone is a pair with a gap, and the order says nothing.
    """
    slots: list[list[int]] = []
    for number, part in enumerate(parts):
        if not (number and _is_text(part) and _is_text(parts[number - 1])):
            slots.append([number])
        elif isinstance(part, TextGap) and not isinstance(parts[number - 1], TextGap):
            slots[-1].append(number)
        else:
            raise UserError(
                f"Parts {number} and {number + 1} of the prompt are one text, which can only end in a gap. Join them, "
                f"with a {MASK_TEXT} for each token to fill in, and give an image's file as a pathlib.Path."
            )
    kind = _kind(parts, slots)
    for letter, noun, most in ((IMAGE, "image", trained.most_images), (TEXT, "text", trained.most_texts)):
        if kind.count(letter) > most:
            raise UserError(
                f"The prompt has {kind.count(letter)} {noun}s, gaps included, and this model's rows held at most "
                f"{most}. Leave some out, or train on interleaved samples with so many."
            )
    if len(kind) == 1 and kind not in trained.short:
        slots.append([len(parts)])
        parts = [*parts, TextGap() if kind == IMAGE else ImageGap()]
    kind = _kind(parts, slots)
    if len(kind) == 2 and kind not in trained.short and kind[::-1] in trained.short:
        slots.reverse()
    return parts, slots


def _text_pieces(parts: list[Any], setup: ImageSetup, tokenizer: Any, mask_id: int) -> list[list[int]]:
    length, first = setup.layout.caption_length, parts[0]
    if isinstance(first, TextGap):
        return [[mask_id] * length]
    if isinstance(first, Tokens):  # As in training, a long one is cut.
        given = first.ids[: length - (len(parts) - 1)]
    else:
        given = tokens_with_masks(tokenizer, first.strip(), mask_id)
    if len(given) > (most := length - (len(parts) - 1)):
        raise UserError(
            f"The prompt {first!r} has {len(given)} tokens, and this model's captions have at most {length}"
            f"{'' if most == length else ', with what it is to write'}. Shorten it, or use the words and the letter "
            "case that it was trained on."
        )
    return [setup.layout.text(given)] if len(parts) == 1 else [given, [mask_id] * (length - len(given))]


def _image_ids(part: Any, setup: ImageSetup, mask_id: int) -> list[int]:
    if not isinstance(part, ImageGap):
        return setup.codes([part])[0].tolist()
    if (part.image is None) != (part.mask is None):
        raise UserError("ImageGap takes both an image and a mask of where to repaint it, or neither.")
    if part.image is None:
        return [mask_id] * setup.layout.cells
    return setup.codes([part.image])[0].masked_fill(setup.repainted(part.image, part.mask), mask_id).tolist()
