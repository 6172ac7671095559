"""How a task's tokens become a row of the kind that a model was trained on."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, tensor

from lightning_lm.data.tokenizers import end_token, start_tokens
from lightning_lm.errors import UserError


class RowStyle(NamedTuple):
    """What the training rows were like. The defaults are a masked LM's: one text, between its start and end tokens."""

    joined: bool = False
    filled: bool = False  # One document and end tokens, to the full width.
    document_end: str = "eos"
    framed: bool = False  # Between a start and an end token, as MDLM's are.
    chat: bool = False  # Conversations, of which only the answers were learned.

    def start(self, tokenizer: Any) -> list[int]:
        """Return the token, if any, with which each row began."""
        return frame_tokens(tokenizer)[:1] if self.framed else start_tokens(tokenizer)

    @classmethod
    def of(cls, data_settings: Mapping[str, Any], tokenizer: Any) -> "RowStyle":
        # Of the data modules, only `MaskedDiffusionDataModule` fills rows, and only it has `prompt_column`.
        can_fill = "prompt_column" in data_settings and end_token(tokenizer) is not None
        filled = can_fill and not data_settings.get("pack") and data_settings.get("padding") != "invisible"
        joined, framed = bool(data_settings.get("join")), bool(data_settings.get("framed"))
        # Only `InstructionDataModule` groups its rows by length.
        return cls(
            joined, filled, data_settings.get("document_end", "eos"), framed, "length_group_size" in data_settings
        )


def frame_tokens(tokenizer: Any) -> list[int]:
    """Return the start and the end token of MDLM's rows. GPT-2's are one and the same."""
    if (end := end_token(tokenizer)) is None:
        raise UserError("framed=True, but the tokenizer has no end token. Set framed=False.")
    marks = [*start_tokens(tokenizer), tokenizer.bos_token_id, end]
    return [next(token for token in marks if token is not None), end]


class Row(NamedTuple):
    """A row's tokens, of which those at `span` are scored or written."""

    tokens: Tensor
    span: slice


class Framer:
    """Makes rows of up to `width` tokens.

    Where all training rows had one width, masks follow the continuation, since a task does not say what comes after
    it: end tokens would claim that nothing does. A model that was told each length gets its document's end there.
    """

    def __init__(self, style: RowStyle, tokenizer: Any, mask_id: int, width: int) -> None:
        self.mask_id, self.width = mask_id, width
        self.start = style.start(tokenizer)
        self._fills = style.joined or style.filled
        self._end: list[int] = []
        if style.framed or (not self._fills and style.document_end == "newline"):
            self._end = [mask_id]
        elif not self._fills and style.document_end == "eos" and (end := end_token(tokenizer)) is not None:
            self._end = [end]
        # A task puts one of these for an empty context. Only joined documents have text after an end token.
        stand_ins = [] if style.joined else [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.cls_token_id]
        self._openings = {*self.start, *stand_ins}

    @property
    def room(self) -> int:
        """How many tokens a context and its continuation may have together."""
        return self.width - len(self.start) - len(self._end)

    def row(self, context: Sequence[int], continuation: Sequence[int]) -> Row:
        if context and context[0] in self._openings:
            context = context[1:]
        tokens = [*self.start, *context, *continuation]
        after = [self.mask_id] * (self.width - len(tokens)) if self._fills else self._end
        return Row(tensor(tokens + after), slice(len(tokens) - len(continuation), len(tokens)))


class BlockFramer(Framer):
    """No block sees a later one, so nothing follows the continuation. `opening` stands in for an empty context."""

    def __init__(self, style: RowStyle, tokenizer: Any, mask_id: int, width: int, opening: list[int]) -> None:
        super().__init__(style, tokenizer, mask_id, width)
        self._fills, self._end, self._opening = False, [], opening
        self._openings = set(self.start)

    def row(self, context: Sequence[int], continuation: Sequence[int]) -> Row:
        return super().row(context or self._opening, continuation)


class UnframedTokenizer:
    """A tokenizer that adds no special token. BERT's would put its separator between a context and what follows."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, texts: list[str], **options: Any) -> Any:
        encoded = self._tokenizer(texts, **{**options, "add_special_tokens": False})
        for text, tokens in zip(texts, encoded["input_ids"], strict=True):
            if self._tokenizer.mask_token_id in tokens:
                raise UserError(
                    f"The text {text!r:.80} has {self._tokenizer.mask_token}, which a diffusion model would take for a "
                    "token to fill in. Fix this question, or remove it."
                )
        return encoded
