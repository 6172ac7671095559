"""What an evaluation adds up: the bound with its standard error, the accuracy, and the loss by time."""

import math

import torch
from torch import Tensor, nn

from lightning_lm.metrics.ratio import Ratio

TIME_BINS = 10


def time_bin_name(split: str, index: int) -> str:
    return f"{split}_by_time/{index / TIME_BINS:.1f}-{(index + 1) / TIME_BINS:.1f}"


class BoundMetrics(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.moments = Ratio(5)
        self.accuracy = Ratio()
        self.by_time = Ratio(TIME_BINS)

    def add_rows(self, nelbo: Tensor, tokens: Tensor) -> None:
        """Each row's summed bound, and its number of tokens. Padding rows have none."""
        tokens = tokens.float()
        products = torch.stack([nelbo, tokens, nelbo * nelbo, nelbo * tokens, tokens * tokens]).sum(1)
        rows = (tokens > 0).sum()
        self.moments.update(products, rows)

    def add_masked_tokens(self, cross_entropy: Tensor, hits: Tensor, time: Tensor) -> None:
        self.accuracy.update(hits.sum(), torch.tensor(len(hits)))
        bins = nn.functional.one_hot((time * TIME_BINS).long().clamp(max=TIME_BINS - 1), TIME_BINS)
        self.by_time.update((bins * cross_entropy[:, None]).sum(0), bins.sum(0))

    def take(self, split: str) -> dict[str, float]:
        """The metrics over all ranks, after which it starts again."""
        with self.moments.sync_context():
            rows = float(self.moments.count[0])
        nelbo, tokens, nelbo_squared, product, tokens_squared = self.moments.take().tolist()
        mean = nelbo / tokens
        metrics = {"loss": mean, "nelbo": mean, "bits_per_token": mean / math.log(2)}
        metrics |= {"perplexity": float(torch.tensor(mean).exp()), "masked_accuracy": float(self.accuracy.take())}
        if rows > 1:  # Of a ratio of sums, with rows as independent. Evenly spread times make the true error smaller.
            scatter = max(nelbo_squared - 2 * mean * product + mean**2 * tokens_squared, 0)
            metrics["nelbo_standard_error"] = math.sqrt(scatter / (rows - 1)) / tokens
        by_time = {time_bin_name(split, index): loss for index, loss in enumerate(self.by_time.take().tolist())}
        filled = {name: loss for name, loss in by_time.items() if not math.isnan(loss)}
        return {f"{split}/{name}": value for name, value in metrics.items()} | filled
