"""Token ids say nothing of their tokenizer, and another model's would be audited as gibberish."""

from typing import Any

from lightning_lm.data import tokenizers
from lightning_lm.errors import UserError
from lightning_lm.evaluation.audit.documents import DocumentSet

_CHECKED_ROWS = 100


def require_own_ids(documents: DocumentSet, tokenizer: Any, model: str) -> None:
    """Refuse ids beyond the vocabulary, and prefixes and secrets that the tokenizer would mostly cut otherwise.

    A column `input_ids` may hold any ids, such as the random ones of a capacity run.
    """
    if documents.kind == "conversation":
        return
    way_out = f"Decode the rows with their own tokenizer, and give {model} the text."
    size = len(tokenizer)
    rows: list[list[int]] = []
    for document in documents.documents:
        parts = [document.content] if documents.kind == "text" else document.content or []
        tokens = [token for part in parts if isinstance(part, list) for token in part]
        if max(tokens, default=0) >= size:
            raise UserError(f"{document.place} has the token id {max(tokens)}: expected one below {size}. {way_out}")
        if tokens and documents.kind == "secret" and len(rows) < _CHECKED_ROWS:
            rows.append(tokens)
    again = tokenizers.encode(tokenizer, [tokenizers.decode(tokenizer, tokens) for tokens in rows])
    if sum(map(list.__eq__, rows, again)) < len(rows) / 2:
        raise UserError(f"The token ids of {documents.name} seem to be of another tokenizer than {model}'s. {way_out}")
