"""The tokens that end a turn and that a base model has never learned to write, so that their rows must be trained."""

from typing import Any

from torch.nn import functional as F

# Tokens that pretraining never saw have had the same gradients, so their rows of the head are alike, or are still zero.
_ALIKE_COSINE = 0.99
# For a token that the model is said to stop at. Tuning may move a row little: SmolLM2-Instruct's end is still at 0.991.
_SAME_COSINE = 0.9995
_NEAR_ZERO_SHARE = 0.05  # Of the median row's norm.


def ends_to_train(model: Any, ends: list[int], method: str) -> list[int]:
    """Return those of `ends` whose embeddings and rows of the head must be trained beside what `method` trains."""
    if method in ("full", "none"):
        return []
    known = model.generation_config.eos_token_id
    known = known if isinstance(known, list) else [known]
    limits = {token: _SAME_COSINE if token in known else _ALIKE_COSINE for token in ends}
    untrained = [token for token in ends if _looks_untrained(model, token, limits[token])]
    if method != "lora":
        return untrained
    # LoRA can train single rows, so it trains every end that the model is not known to stop at.
    return [token for token in ends if token in untrained or token not in known]


def _looks_untrained(model: Any, token: int, cosine_limit: float) -> bool:
    head = model.get_output_embeddings().weight.detach()
    norms = head.norm(dim=1).float()
    if norms[token] < _NEAR_ZERO_SHARE * norms.median():
        return True
    cosines = F.linear(head[token], head).float() / (norms * norms[token]).clamp(min=1e-12)
    return int((cosines > cosine_limit).sum()) > 1
