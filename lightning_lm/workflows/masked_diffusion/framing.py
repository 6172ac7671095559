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

    @classmethod
    def of(cls, data_settings: Mapping[str, Any], tokenizer: Any) -> "RowStyle":
        # Of the data modules, only `MaskedDiffusionDataModule` fills rows, and only it has `prompt_column`.
        can_fill = "prompt_column" in data_settings and end_token(tokenizer) is not None
        filled = can_fill and not data_settings.get("pack") and data_settings.get("padding") != "invisible"
        return cls(bool(data_settings.get("join")), filled, data_settings.get("document_end", "eos"))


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
        self.start = start_tokens(tokenizer)
        self._fills = style.joined or style.filled
        self._end: list[int] = []
        if not self._fills and style.document_end == "newline":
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
