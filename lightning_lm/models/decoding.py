"""Continuing prompts token by token, with none of the generation settings that a model may carry."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from lightning_lm.errors import UserError, require_at_least, require_known_settings
from lightning_lm.models.finite import require_finite_logits
from lightning_lm.models.memory_budget import MemoryBudget
from lightning_lm.models.split_model import SplitModel

# Where rows may stop early, the cache grows by this many positions at a time.
_ROOM_AT_ONCE = 32


@dataclass(frozen=True)
class Sampling:
    """The settings by which a token is drawn from logits. The defaults leave the model's distribution as it is.

    Args:
        temperature: The number that the logits are divided by. 0 is greedy decoding.
        top_k: Draw only from this many of the likeliest tokens.
        top_p: Draw only from the fewest likeliest tokens whose probabilities add up to at least this.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        require_at_least(0, temperature=self.temperature)
        require_at_least(1, top_k=self.top_k)
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p={self.top_p}: expected a probability above 0 and up to 1.")

    @classmethod
    def changed(cls, sampling: "Sampling | None", settings: Mapping[str, Any]) -> "Sampling":
        """Return `sampling`, or else the default one, with some of its fields set."""
        require_known_settings(settings, [field.name for field in fields(cls)])
        return replace(sampling or cls(), **settings)

    @property
    def changes_logits(self) -> bool:
        return self != Sampling()

    def apply(self, logits: Tensor) -> Tensor:
        """Logits of the sampler's own distribution. Temperature 0 is greedy. Top-p keeps the token that crosses p."""
        require_finite_logits(logits)
        if self.temperature == 0:
            return torch.full_like(logits, -torch.inf).scatter_(-1, logits.argmax(-1, keepdim=True), 0)
        logits = logits / self.temperature
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[..., -1:], -torch.inf)
        if self.top_p < 1:
            probabilities, order = logits.softmax(-1).sort(descending=True, stable=True)
            beyond = probabilities.cumsum(-1) - probabilities >= self.top_p
            logits = logits.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
        return logits

    def draw(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """Return a token for each row of logits, from a CPU generator."""
        return self.pick(logits, _uniform(len(logits), generator))

    def pick(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """Return the token at each row's [rows, 1] quantile. In float64, since float32 never draws the far tail."""
        device = logits.device
        if device.type == "mps":  # It has no float64.
            logits = logits.cpu()
        cumulative = self.apply(logits.double()).softmax(-1).cumsum(-1)
        thresholds = uniform.to(logits.device) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, thresholds, right=True)[:, 0].to(device)


def _uniform(rows: int, generator: torch.Generator) -> Tensor:
    return torch.rand(rows, 1, generator=generator, dtype=torch.float64)


@dataclass(frozen=True)
class SeededChoice:
    """Draws tokens with noise that is the same however the rows are divided into batches.

    Only the first `vocabulary` ids are drawn, since a head may be padded with ids that have no text.
    """

    sampling: Sampling
    vocabulary: int
    seed: int

    def for_rows(self, rows: list[int], count: int) -> Callable[[Tensor], Tensor]:
        """Return a function that draws the next tokens of these rows out of `count`, from their first step on."""
        generator = torch.Generator().manual_seed(self.seed)
        return lambda logits: self.sampling.pick(logits[:, : self.vocabulary], _uniform(count, generator)[rows])


# A function must choose by a row's logits alone, as `greedy` does, since it is given the rows in any batches.
Choice = SeededChoice | Callable[[Tensor], Tensor]


def as_prompts(prompt: str | Sequence[str]) -> list[str]:
    """Return one prompt, or several, as a list."""
    prompts = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
    if not prompts or not all(isinstance(one, str) for one in prompts):
        raise UserError(f"prompt={prompt!r:.60}: expected a text, or a list of one or more texts.")
    return prompts  # type: ignore[return-value]


def argmax(logits: Tensor) -> Tensor:
    # NumPy's is vectorized, and several times as fast as torch's on a CPU.
    return torch.from_numpy(logits.detach().numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def greedy(logits: Tensor) -> Tensor:
    chosen = argmax(logits)
    require_finite_logits(logits.gather(-1, chosen[..., None]))  # Both take a NaN for the largest.
    return chosen


def continue_prompts(
    model: SplitModel,
    prompts: Tensor,
    length: int,
    choose: Choice = greedy,
    stops: Sequence[int] = (),
    budget: MemoryBudget | None = None,
) -> Tensor:
    """Return the [rows, length] tokens that a causal or encoder-decoder model writes after prompts of equal length.

    It returns fewer only once every row has written one of `stops`, after which a row is filled with the first of
    them. The model's own end token does not stop it. Rows are decoded in batches that fit the budget.
    A model that does not return and take a `cache` reads its whole rows again for each token.
    With a sharded model, all ranks call with the same `length` and `stops`, and each with any prompts.
    """
    budget = budget or MemoryBudget(model)

    def have_stopped(written: Tensor) -> bool:
        return all(budget.from_each_rank(bool(torch.isin(written, written.new_tensor(stops)).any(dim=1).all())))

    def continued(batch: Sequence[int]) -> Tensor:
        rows = list(batch)
        own_choice = choose.for_rows(rows, len(prompts)) if isinstance(choose, SeededChoice) else choose
        return continue_batch(model, prompts[rows], length, own_choice, have_stopped if stops else None)

    whole = prompts.shape[1] + max(length, 0)
    read = prompts.shape[1] if model.separable else whole  # A plain model has no cache.
    written = budget.map(continued, range(len(prompts)), read, cached=whole)
    if not stops:
        return torch.stack(written)
    return pad_sequence([_up_to_stop(row, stops) for row in written], batch_first=True, padding_value=stops[0])


def _up_to_stop(row: Tensor, stops: Sequence[int]) -> Tensor:
    """How far a row goes on after its stop depends on the others in its batch."""
    ends = (at + 1 for at, token in enumerate(row.tolist()) if token in stops)
    return row[: next(ends, len(row))]


def continue_batch(
    model: SplitModel,
    prompts: Tensor,
    length: int,
    choose: Callable[[Tensor], Tensor],
    is_done: Callable[[Tensor], bool] | None = None,
    real: Tensor | None = None,
) -> Tensor:
    """Return up to `length` new tokens for each row, and fewer once `is_done` says so of those written so far.

    `real` marks the prompts' own tokens where they are padded: on the left, or for an encoder on the right.
    """
    from lightning_lm.models.key_value_cache import cache_argument, reserve

    config = model.model.config
    tokens, tokens_name = prompts, "input_ids"
    encoder_inputs: dict[str, Any] = {}
    if config.is_encoder_decoder:
        tokens, tokens_name = prompts.new_full((len(prompts), 1), config.decoder_start_token_id), "decoder_input_ids"
        encoder_inputs = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts) if real is None else real}
    start = tokens.shape[1]

    def last(count: int) -> dict[str, Any]:
        """Return the arguments that read so many of the last tokens."""
        inputs = {tokens_name: tokens[:, -count:]}
        if real is not None and config.is_encoder_decoder:
            inputs["attention_mask"] = real
        elif real is not None:
            mask = F.pad(real, (0, tokens.shape[1] - start), value=1)
            inputs |= {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, -count:]}
        return inputs

    remembered: dict[str, Any] = {}  # The arguments that stand for all but the last token.
    for step in range(length):
        if remembered:
            states, output = model.states(**last(1), **remembered, use_cache=True)
            if output.get("cache") is not remembered["cache"]:  # The model ignored it, and began another.
                remembered = {}
        if not remembered:
            states, output = model.last_states(1, **last(tokens.shape[1]) | encoder_inputs, use_cache=True)
        if step == 0 and (remembered := cache_argument(output)):
            if config.is_encoder_decoder:  # The encoder has read the prompt, with any virtual tokens before it.
                remembered["encoder_outputs"] = (output.encoder_last_hidden_state,)
            reserve(remembered["cache"], length - 1 if is_done is None else min(length - 1, _ROOM_AT_ONCE))
        elif remembered and is_done is not None and step % _ROOM_AT_ONCE == 0:
            reserve(remembered["cache"], _ROOM_AT_ONCE)

        chosen = choose(model.logits(states[:, -1])).to(tokens.device)
        tokens = torch.cat([tokens, chosen[:, None]], dim=1)
        if is_done is not None and is_done(tokens[:, start:]):
            break
    return tokens[:, start:]
