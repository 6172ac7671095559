"""What a model of text and images can make. `fill` takes any prompt, and the other methods are short forms of it.

With several ranks, all must call these with the same arguments.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from lightning_lm.data import tokenizers
from lightning_lm.data.images import ImageLike
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.models.decoding import Sampling, as_prompts
from lightning_lm.models.modes import device_of, evaluating
from lightning_lm.models.sharding import call_gathered
from lightning_lm.randomness import derive_seed
from lightning_lm.ranks import stopping_point
from lightning_lm.workflows.masked_diffusion.generation import TOKENS_AT_ONCE, Generation
from lightning_lm.workflows.masked_diffusion.images import prompts
from lightning_lm.workflows.masked_diffusion.images.pictures import ImageSetup, Picture
from lightning_lm.workflows.masked_diffusion.images.prompts import ImageGap, Prompt, TextGap, Tokens
from lightning_lm.workflows.masked_diffusion.images.rows import IMAGE, TEXT
from lightning_lm.workflows.masked_diffusion.prompts import tokens_with_masks
from lightning_lm.workflows.masked_diffusion.samplers import Sampler

_UNFAMILIAR = 0.01  # Of the chance that a uniform guess gives a token.


class ImageFilling(Generation):
    """A part of `MaskedDiffusionModule`. Each method's `settings` are those of `sampler_with`."""

    def fill(
        self, prompt: Prompt, count: int = 1, *, sampling: Sampling | None = None, seed: int = 0, **settings: Any
    ) -> list[list[Any]]:
        """Return `count` copies of the prompt, with a text for each `TextGap` and a Pillow image for each `ImageGap`.

        A prompt is a list of texts, images and gaps, such as `[Path("cat.png"), "what is it?", TextGap()]`. If no
        image is to be drawn, the text is the greedy one, unless `sampling` or `settings` are given.
        """
        require_at_least(1, count=count)
        return self._fill([prompt], count, sampling, seed, settings)

    def draw(
        self,
        prompt: str | Sequence[str] = "",
        count: int = 1,
        *,
        sampling: Sampling | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> list[Picture]:
        """Return `count` pictures for each prompt, as `image` and `caption`. An empty prompt gets a new caption."""
        require_at_least(1, count=count)
        asked = [[ImageGap(), _text_or_gap(text)] for text in as_prompts(prompt)]
        return [Picture(*filled) for filled in self._fill(asked, count, sampling, seed, settings)]

    def inpaint(
        self,
        image: ImageLike,
        mask: ImageLike,
        prompt: str = "",
        count: int = 1,
        *,
        sampling: Sampling | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> list[Picture]:
        """Return `count` pictures of `image`, with each cell drawn anew in which `mask` has something white."""
        asked = [ImageGap(image, mask), _text_or_gap(prompt)]
        return [Picture(*filled) for filled in self.fill(asked, count, sampling=sampling, seed=seed, **settings)]

    def caption(
        self, images: Sequence[ImageLike], *, sampling: Sampling | None = None, seed: int = 0, **settings: Any
    ) -> list[str]:
        """Return a caption for each image: the greedy one, unless `sampling` or `settings` are given."""
        if not isinstance(images, list | tuple) or not images:
            raise UserError("images: expected a list of one or more files, Pillow images or arrays.")
        asked = [[Path(image) if isinstance(image, str) else image, TextGap()] for image in images]
        return [caption for _, caption in self._fill(asked, 1, sampling, seed, settings)]

    def draw_for(self, captions: Sequence[str], sampling: Sampling, seed: int) -> list[Picture]:
        """Return a picture for each caption, for `SampleQuality`. As in training, a long caption is cut."""
        asked = [[ImageGap(), Tokens(ids)] for ids in tokenizers.encode(self.tokenizer, captions)]
        return [Picture(*filled) for filled in self._fill(asked, 1, sampling, seed, {})]

    def answer_about(self, images: Sequence[Image], questions: Sequence[str]) -> list[str]:
        """Return the greedy answer to each image's question, for `SampleQuality`."""
        encoded = tokenizers.encode(self.tokenizer, questions)
        asked = [[image, Tokens(ids), TextGap()] for image, ids in zip(images, encoded, strict=True)]
        return [answer for *_, answer in self._fill(asked, 1, None, 0, {})]

    def unfamiliar(self, prompt: str) -> list[str]:
        """Return the prompt's tokens that the model all but never puts in a caption, and so probably never saw."""
        layout, denoiser, device = self._image_setup.layout, self.denoiser, device_of(self.denoiser.model)
        places = torch.tensor([layout.pair_places], device=device)
        blank, level = torch.full_like(places, denoiser.mask_id), torch.tensor(self.objective.schedule.ends[1:])

        def chances() -> Tensor:
            states = denoiser.states(blank, level, places=places)[0, layout.cells :]
            return denoiser.head(states)[:, : layout.text_ids].softmax(-1).amax(0)

        with evaluating(denoiser.model):
            rare = (call_gathered(denoiser.model, chances) < _UNFAMILIAR / layout.text_ids).tolist()
        tokens = tokens_with_masks(self.tokenizer, prompt.strip(), denoiser.mask_id)
        given = [token for token in tokens if token not in (denoiser.mask_id, layout.end)]
        return [tokenizers.decode(self.tokenizer, [token]) for token in given if rare[token]]

    def _captions_of_codes(self, codes: Tensor) -> list[str]:
        setup = self._image_setup
        blank = torch.full((len(codes), setup.layout.caption_length), self.denoiser.mask_id)
        rows = self._filled_rows(torch.cat([codes.cpu(), blank], dim=1), IMAGE + TEXT, None, 0)
        texts = rows[:, setup.layout.cells :].tolist()
        return [prompts.filled_text(TextGap(), tokens, setup, self.tokenizer) for tokens in texts]

    def _fill(
        self, asked: Sequence[Prompt], count: int, sampling: Sampling | None, seed: int, settings: dict[str, Any]
    ) -> list[list[Any]]:
        """Fill each prompt `count` times. All have their texts and images in the same order."""
        setup, mask_id = self._image_setup, self.denoiser.mask_id
        templates = [prompts.template_of(prompt, setup, self.tokenizer, mask_id) for prompt in asked]
        if any(mask_id not in template.tokens for template in templates):
            raise UserError(
                "The prompt has nothing to fill in. Add a [MASK] or a gap: TextGap() or ImageGap() in Python, and "
                "<text> or <image> on the command line."
            )
        sampler = None
        if any(map(prompts.has_image_gap, asked)):
            sampler = self.sampler_with(sampling, **settings)
        elif sampling or settings:
            sampler = self.sampler_with(sampling, **{"guidance": 0.0, **settings})
        blank = torch.tensor([template.tokens for template in templates]).repeat_interleave(count, 0)
        rows = self._filled_rows(blank, templates[0].kind, sampler, seed)

        def filled(part: Any, tokens: Tensor) -> Any:
            if isinstance(part, ImageGap):
                return setup.image_of(tokens)
            if isinstance(part, str | Tokens | TextGap):
                return prompts.filled_text(part, tokens.tolist(), setup, self.tokenizer)
            return part

        return [
            [filled(part, row[span]) for part, span in zip(prompt, template.spans, strict=True)]
            for prompt, template, own in zip(asked, templates, rows.split(count), strict=True)
            for row in own
        ]

    def _filled_rows(self, blank: Tensor, kind: str, sampler: Sampler | None, seed: int) -> Tensor:
        layout, filled = self._image_setup.layout, []
        for index, rows in enumerate(blank.split(max(1, TOKENS_AT_ONCE // blank.shape[1]))):
            stopping_point()
            places = torch.tensor(layout.places(kind)).expand_as(rows)
            if sampler is None:
                # A row's tokens come one a pass, whatever the other rows hold.
                passes = max(layout.caption_length, int((rows == self.denoiser.mask_id).sum(1).max()))
                filled.append(self._greedily(rows, passes, places=places))
            else:
                options = {"places": places, "window": None, "start": ()}
                filled.append(self.sample(rows, sampler, derive_seed(seed, index), **options).tokens)
        return torch.cat(filled).cpu()

    @property
    def _image_setup(self) -> ImageSetup:
        if self.images is None:
            raise UserError("This model is of text alone. To draw and caption, train one on a TextImageDataModule.")
        return self.images


def _text_or_gap(text: str | None) -> str | TextGap:
    return text if text and text.strip() else TextGap()
