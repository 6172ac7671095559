"""What a block diffusion model writes. With several ranks, all must call these with the same arguments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_lm.data import tokenizers
from lightning_lm.data.conversations.chat_format import ChatFormat
from lightning_lm.data.conversations.layouts import checked
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.evaluation.scorer import CHAT_DATE
from lightning_lm.models.decoding import Sampling, as_prompts
from lightning_lm.models.modes import evaluating
from lightning_lm.models.sharding import call_gathered
from lightning_lm.randomness import derive_seed
from lightning_lm.ranks import stopping_point
from lightning_lm.workflows.masked_diffusion import prompts
from lightning_lm.workflows.masked_diffusion.blocks.sampling import require_block_sampler, write_blocks
from lightning_lm.workflows.masked_diffusion.images.filling import ImageFilling
from lightning_lm.workflows.masked_diffusion.passes import Passes
from lightning_lm.workflows.masked_diffusion.samplers import Sampler, Samples

_ROWS_AT_ONCE = 32
_SHOWN_TOKENS = 48
_GREEDY = Sampler("confidence", sampling=Sampling(temperature=0))


class BlockGeneration(ImageFilling):
    """A part of `MaskedDiffusionModule`. Without `diffusion_block`, each method is that of `Generation`."""

    denoiser: Any
    diffusion_block: int | None

    @property
    def block_room(self) -> int:
        """The most tokens that are read at once: a pretrained model's context, or the DiT's training rows."""
        return self.denoiser.room if self.denoiser.is_anchored else self.window or self.denoiser.room

    @property
    def opening(self) -> list[int]:
        """What a row with no prompt starts with. A causal model cannot predict from nothing."""
        marks = [self.tokenizer.bos_token_id, tokenizers.end_token(self.tokenizer)]
        return self.start_tokens or [token for token in marks if token is not None][: self.denoiser.is_anchored]

    @property
    def block_sampler(self) -> Sampler:
        """The default sampler for text. A model with images may have guidance, which is for those."""
        return replace(self.sampler, guidance=0.0)

    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, date=CHAT_DATE)

    def continue_tokens(
        self,
        starts: Sequence[Sequence[int]],
        length: int | Sequence[int],
        sampler: Sampler | None = None,
        seed: int = 0,
        **options: Any,
    ) -> Samples:
        """Return the `tokens` that follow each list of ids in `starts`, written block by block, and `network_calls`.

        It needs `diffusion_block`. `options` are those of `write_blocks`, such as `cache=False`.
        """
        sampler = sampler or self.block_sampler
        if not self.diffusion_block:
            raise UserError("This model has no diffusion_block, so it fills in a whole template. Use sample.")
        require_block_sampler(sampler)
        starts = [start or self.opening for start in starts]
        lengths = [length] * len(starts) if isinstance(length, int) else length
        self._require_writable(starts, lengths)
        arguments = self.objective.schedule, starts, lengths, sampler, torch.Generator().manual_seed(seed)

        def write() -> Samples:
            passes = Passes(self.denoiser)
            samples = write_blocks(
                passes, *arguments, room=self.block_room, kept_first=len(self.start_tokens), **options
            )
            passes.finish()
            return samples

        with evaluating(self.denoiser.model):
            return call_gathered(self.denoiser.model, write)

    def sample(self, template: Tensor, sampler: Sampler | None = None, seed: int = 0, **options: Any) -> Samples:
        """Fill each `denoiser.mask_id` in [rows, positions] token ids, and return the `tokens` and `network_calls`.

        With `trajectory=True` the result also has the tokens after each call. With `diffusion_block`, a text's masks
        must be at the end of its row. `sampler_with` makes a `sampler`.
        """
        if not self.diffusion_block or "places" in options:
            return super().sample(template, sampler, seed, **options)
        masked = template == self.denoiser.mask_id
        if (masked[:, :-1] & ~masked[:, 1:]).any():
            raise _no_infilling()
        if not masked.any():
            return Samples(template)
        starts = [row[~own].tolist() for row, own in zip(template, masked, strict=True)]

        def whole(written: Tensor) -> Tensor:
            is_wanted = torch.arange(written.shape[1]) < masked.sum(1, keepdim=True).cpu()
            return template.to(written.device).masked_scatter(masked.to(written.device), written[is_wanted])

        if watch := options.get("watch"):
            options["watch"] = lambda written: watch(whole(written))
        found = self.continue_tokens(starts, masked.sum(1).tolist(), sampler, seed, **options)
        return Samples(
            whole(found.tokens), found.network_calls, found.trajectory and list(map(whole, found.trajectory))
        )

    def generate(
        self,
        prompt: Any = "",
        count: int = 1,
        length: int | None = None,
        sampling: Sampling | None = None,
        seed: int = 0,
        watch: Callable[[list[str]], None] | None = None,
        **settings: Any,
    ) -> list[str]:
        """Return `count` texts for each prompt: the prompt and what follows, or for a chat model the answer alone.

        Without `diffusion_block`, each [MASK] in a prompt is a token to fill in. A chat model's prompt may be a list
        of messages. `settings` are those of `sampler_with`, and `watch` gets the texts after each network call.
        """
        if not self.diffusion_block:
            return super().generate(prompt, count, length, sampling, seed, watch, **settings)
        require_at_least(1, count=count, length=length)
        cache = settings.pop("cache", True)
        sampler, is_chat = self.sampler_with(sampling, **{"guidance": 0.0, **settings}), self.row_style.chat
        starts = [tokens for tokens in self._prompt_tokens(prompt) for _ in range(count)]
        stops = self._stops()

        def texts(own: Sequence[list[int]], written: Tensor) -> list[str]:
            shown = [[] if is_chat else start[len(self.start_tokens) :] for start in own]
            rows = (before + _up_to_stop(row, stops) for before, row in zip(shown, written.tolist(), strict=True))
            return [prompts.with_mask_signs(self.tokenizer, row, self.denoiser.mask_id) for row in rows]

        def show(own: Sequence[list[int]], written: Tensor) -> None:
            if watch is not None:
                watch([text.rstrip(prompts.MASK_SIGN) for text in texts(own, written)])

        found = []
        for at in range(0, len(starts), _ROWS_AT_ONCE):
            own = starts[at : at + _ROWS_AT_ONCE]
            lengths = [length or self._default_length(start) for start in own]
            options = {"stops": stops, "cache": cache, "watch": watch and partial(show, own)}
            written = self.continue_tokens(own, lengths, sampler, derive_seed(seed, at), **options).tokens
            found += [
                texts([start], row[None, :most])[0] for start, row, most in zip(own, written, lengths, strict=True)
            ]
        return [text.strip() for text in found] if is_chat else found

    def sample_tokens(
        self, count: int, length: int | None, sampling: Sampling, seed: int
    ) -> tuple[list[list[int]], dict[str, Any]]:
        if not self.diffusion_block:
            return super().sample_tokens(count, length, sampling, seed)
        sampler, opening = self.sampler_with(sampling, guidance=0.0), self.opening
        length = length or self._default_length(opening)
        rows, calls = [], 0
        for at in range(0, count, _ROWS_AT_ONCE):
            stopping_point()
            starts = [opening] * min(_ROWS_AT_ONCE, count - at)
            found = self.continue_tokens(starts, length, sampler, derive_seed(seed, at))
            rows += [opening + row for row in found.tokens.tolist()]
            calls += found.network_calls
        settings = {"sampler": sampler.name, "steps": sampler.steps, **asdict(sampling)}
        settings |= {"diffusion_block": self.diffusion_block, "changes_law": sampler.changes_distribution}
        return rows, settings | {"network_calls": calls}

    def fill_continuations(self, starts: Sequence[list[int]], lengths: Sequence[int], passes: int) -> list[list[int]]:
        if not self.diffusion_block:
            return super().fill_continuations(starts, lengths, passes)
        written = self.continue_tokens(starts, lengths, _GREEDY).tokens.tolist()
        return [row[:length] for row, length in zip(written, lengths, strict=True)]

    def unmasking_after(self, start: list[int]) -> list[dict[str, Any]]:
        """Return the rows of the table `unmasking` for one sample that goes on from these tokens."""
        stops = self._stops()
        found = self.continue_tokens(
            [start], self._possible_length(start or self.opening, _SHOWN_TOKENS), stops=stops, trajectory=True
        )
        length = len(_up_to_stop(found.tokens[0].tolist(), stops)) + 1
        steps = torch.cat(found.trajectory or []).cpu()[:, :length]
        given = torch.tensor(start[-_SHOWN_TOKENS // 2 :], dtype=torch.long).expand(len(steps), -1)
        return prompts.unmasking_rows(self.tokenizer, torch.cat([given, steps], 1), self.denoiser.mask_id)

    def _require_writable(self, starts: Sequence[Sequence[int]], lengths: Sequence[int]) -> None:
        if not starts or len(starts) != len(lengths) or min(lengths) < 1:
            raise UserError(f"length={lengths}: expected one or more prompts, and a length of at least 1 for each.")
        for start, length in zip(starts, lengths, strict=True):
            if self.denoiser.is_anchored and not start:
                raise UserError("The prompt is empty, and the tokenizer has no start or end token. Give a prompt.")
            if start and not 0 <= min(start) <= max(start) < self.denoiser.ids:
                raise UserError(f"A prompt has an id outside the vocabulary: expected 0 to {self.denoiser.ids - 1}.")
            if len(start) >= self.block_room:
                raise UserError(
                    f"The prompt has {len(start):,} tokens: expected fewer than {self.block_room:,}. Shorten it."
                )
            if (most := self._possible_length(start, length)) < length:
                raise UserError(
                    f"After a prompt of {len(start):,} tokens, the model's {self.block_room:,} have no room to go on "
                    f"in blocks of {self.diffusion_block}. Shorten the prompt, or give a length of at most {most}."
                )

    def _possible_length(self, start: Sequence[int], length: int) -> int:
        """To write beyond its context, a model needs room for a whole block after the prompt."""
        can_slide = max(len(start), 2) + self.denoiser.size <= self.block_room
        return length if can_slide else max(1, min(length, self.block_room - len(start)))

    def _stops(self) -> list[int]:
        if self.row_style.chat:
            return self.chat_format().stop_tokens
        return [token for token in [tokenizers.end_token(self.tokenizer)] if token is not None]

    def _default_length(self, start: list[int]) -> int:
        """Write up to the length of the training rows, and at least half as many tokens."""
        window = self.window or self.block_room
        return self._possible_length(start, max(window - len(start), window // 2))

    def _prompt_tokens(self, prompt: Any) -> list[list[int]]:
        if not self.row_style.chat:
            if any(prompts.MASK_TEXT in text for text in as_prompts(prompt)):
                raise _no_infilling()
            return [self.start_tokens + tokenizers.encode_prompt(self.tokenizer, text) for text in as_prompts(prompt)]
        is_one = isinstance(prompt, str) or any(isinstance(turn, Mapping) for turn in prompt)
        asked = [prompt] if is_one else prompt
        if not asked or not all(one.strip() if isinstance(one, str) else one for one in asked):
            raise UserError("The prompt is empty: expected something to answer, as in --prompt 'What is a tuple?'.")
        chat = self.chat_format()
        conversations = ([{"role": "user", "content": one}] if isinstance(one, str) else list(one) for one in asked)
        return [chat.prompt(checked(turns)[0]) for turns in conversations]


def _up_to_stop(tokens: list[int], stops: Sequence[int]) -> list[int]:
    return tokens[: next((at for at, token in enumerate(tokens) if token in stops), None)]


def _no_infilling() -> UserError:
    return UserError(
        "A model with diffusion_block sees no later block, so it cannot fill in a [MASK] before given text. "
        "Give a prompt to continue, with a length."
    )
