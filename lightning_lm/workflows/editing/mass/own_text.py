"""Text that a model writes by itself, as a stand-in for the text that it was trained on.

Statistics protect only the kind of text that they come from, and no text that ships with Python is broad enough.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_lm.data.tokenizers import special_ids
from lightning_lm.models.decoding import Sampling, SeededChoice, continue_prompts
from lightning_lm.models.modes import device_of
from lightning_lm.models.scoring import rows_per_pass
from lightning_lm.models.split_model import SplitModel
from lightning_lm.randomness import derive_seed, numpy_rng
from lightning_lm.workflows.editing.cases import Encoder

_CAPITALIZED = re.compile(r" ?[A-Z][a-z]{2,}")


@dataclass(frozen=True)
class _ChoiceWithout(SeededChoice):
    banned: Tensor

    def for_rows(self, rows: list[int], count: int) -> Callable[[Tensor], Tensor]:
        choose = super().for_rows(rows, count)
        return lambda logits: choose(logits.index_fill(1, self.banned.to(logits.device), -torch.inf))


def written_passages(model: Any, encoder: Encoder, count: int, length: int, purpose: str) -> Tensor:
    """Return [count, length] tokens, drawn from the model's own distribution. Each `purpose` gets other draws.

    A passage opens with a random capitalized word, so that topics and names vary. Special tokens and white space alone
    are never drawn, since small models get stuck in them.
    """
    split, special = SplitModel(model), special_ids(encoder.tokenizer)
    vocabulary = min(len(encoder.tokenizer), model.config.get_text_config().vocab_size)
    texts = dict(enumerate(encoder.tokenizer.batch_decode([[token] for token in range(vocabulary)])))
    banned = {token for token, text in texts.items() if token in special or not text.strip()}
    allowed = sorted(texts.keys() - banned)
    openings = numpy_rng(purpose).choice(
        [one for one in allowed if _CAPITALIZED.fullmatch(texts[one])] or allowed, count
    )
    prompts = torch.tensor([[*encoder.start, token] for token in openings.tolist()], device=device_of(model))
    written = []
    batches = prompts.split(rows_per_pass(model, 32))
    for number, batch in enumerate(tqdm(batches, "Writing ordinary text", leave=False, unit="batch", delay=2)):
        choose = _ChoiceWithout(
            Sampling(), vocabulary, derive_seed(purpose, number), torch.tensor(sorted(banned)).long()
        )
        written.append(continue_prompts(split, batch, length - batch.shape[1], choose))
    return torch.cat([prompts, torch.cat(written)], 1).cpu()
