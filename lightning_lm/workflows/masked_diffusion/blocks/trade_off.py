"""What it costs to reveal several tokens in one network call, measured on held-out text with no judge.

At a threshold, each call reveals every position whose likeliest token is at least that likely, and always the surest
one. The positions are chosen before their tokens are known, so this defines a distribution, and the loss is exact.
"""

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_lm.models.sharding import call_gathered
from lightning_lm.ranks import gathered, rank_and_size, summed_over_ranks
from lightning_lm.workflows.masked_diffusion.batches import NoisyBatch
from lightning_lm.workflows.masked_diffusion.blocks.denoiser import BlockDenoiser
from lightning_lm.workflows.masked_diffusion.blocks.layout import Blocks

# None reveals one token in a call, and 0 the whole block.
THRESHOLDS = (None, 0.9, 0.5, 0.2, 0.1, 0.0)
_TOKENS = 512  # About so many of each rank's batch are measured.


def trade_off(denoiser: BlockDenoiser, batch: NoisyBatch) -> list[dict[str, float | None]]:
    """Return a row for each threshold. All ranks call this, each with a batch of its own."""
    rows = slice(int((batch["counted"].sum(1).cumsum(0) < _TOKENS).sum()) + 1)
    clean = batch["input_ids"][rows], batch["segments"][rows], batch["position_ids"][rows]
    blocks = Blocks._make(part[rows] for part in batch["blocks"])
    table = []
    for threshold in tqdm(THRESHOLDS, "Quality against speed", leave=False, delay=2, disable=bool(rank_and_size()[0])):
        loss, calls = _revealed_at(denoiser, clean, blocks, threshold)
        totals = torch.stack([loss, calls, blocks.used.sum(), batch["counted"][rows].sum()]).float()
        loss_sum, all_calls, slots, tokens = summed_over_ranks(totals).tolist()
        table.append(
            {"threshold": threshold, "tokens_per_call": slots / all_calls, "loss": loss_sum / tokens, "tokens": tokens}
        )
    return table


def _revealed_at(
    denoiser: BlockDenoiser, clean: tuple[Tensor, Tensor, Tensor], blocks: Blocks, threshold: float | None
) -> tuple[Tensor, Tensor]:
    """Return the summed loss of the blocks' true tokens, and the summed number of calls that the blocks take."""
    masked, targets = blocks.used.flatten(0, 1).clone(), blocks.tokens.flatten(0, 1)
    loss, calls = torch.zeros(2, device=masked.device)

    def predictions() -> Tensor:
        states = denoiser.block_states(*clean, blocks, masked)[masked]
        found, done = [states.new_empty(2, 0, dtype=torch.float32)], 0
        for logits in denoiser.logit_chunks(states):
            log_p, wanted = logits.log_softmax(-1), targets[masked][done : done + len(logits), None]
            found.append(torch.stack([log_p.amax(-1).exp(), log_p.gather(1, wanted)[:, 0]]))
            done += len(logits)
        return torch.cat(found, 1)

    while any(gathered(bool(masked.any()))):
        sureness, log_p = torch.full((2, *masked.shape), -1.0, device=masked.device)
        sureness[masked], log_p[masked] = call_gathered(denoiser.model, predictions)
        chosen = torch.zeros_like(masked).scatter(1, sureness.argmax(1, keepdim=True), True)
        chosen = masked & (chosen if threshold is None else chosen | (sureness >= threshold))
        loss, calls = loss - log_p[chosen].sum(), calls + masked.any(1).sum()
        masked &= ~chosen
    return loss, calls
