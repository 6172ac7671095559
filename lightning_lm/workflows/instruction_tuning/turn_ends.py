"""The tokens that end a turn and that a base model has never learned to write, so that their rows must be trained."""

from typing import Any

from torch.nn import functional as F

# Tokens that pretraining never saw have had the same gradients, so their rows of the head are alike, or are still zero.
_ALIKE_COSINE = 0.99
_NEAR_ZERO_SHARE = 0.05  # Of the median row's norm.


def ends_to_train(model: Any, ends: list[int], method: str) -> list[int]:
    """Return those of `ends` whose embeddings and rows of the head must be trained beside what `method` trains."""
    if method in ("full", "none"):
        return []
    untrained = [token for token in ends if _looks_untrained(model, token)]
    if method != "lora":
        return untrained
    # With LoRA a row costs next to nothing, so every end that the model is not known to stop at is trained.
    known = model.generation_config.eos_token_id
    known = known if isinstance(known, list) else [known]
    return [token for token in ends if token in untrained or token not in known]


def _looks_untrained(model: Any, token: int) -> bool:
    head = model.get_output_embeddings().weight.detach()
    norms = head.norm(dim=1).float()
    if norms[token] < _NEAR_ZERO_SHARE * norms.median():
        return True
    cosines = F.linear(head[token], head).float() / (norms * norms[token]).clamp(min=1e-12)
    return int((cosines > _ALIKE_COSINE).sum()) > 1
