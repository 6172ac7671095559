"""Images with captions, texts alone, images alone and interleaved samples, in rows for one diffusion model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from tqdm.auto import tqdm

from lightning_lm.console import say
from lightning_lm.data import tokenizers
from lightning_lm.data.cache import cached_folder, digest
from lightning_lm.data.choosing import first_of_each, text_hashes
from lightning_lm.data.datamodule import SPLITS, BaseDataModule, announce, skipped_notes
from lightning_lm.data.disk_list import DiskList
from lightning_lm.data.images import as_picture, read_image
from lightning_lm.data.overlap import Passages, overlapping
from lightning_lm.data.packing import row_bounds
from lightning_lm.data.sampler import Rows
from lightning_lm.data.sources import Source
from lightning_lm.data.store import TokenStore, write_store
from lightning_lm.data.widest import batch_of, described_rows, full_rows, tokenizer_without_data
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.randomness import numpy_rng
from lightning_lm.workflows.masked_diffusion.images.code_settings import CodeSettings
from lightning_lm.workflows.masked_diffusion.images.image_tokenizers import DecodedImages, ImageTokenizer
from lightning_lm.workflows.masked_diffusion.images.rows import ImageRows, Part, SampleKinds, SampleLayout, text_tokens
from lightning_lm.workflows.masked_diffusion.images.samples import census, hold_out, images_in, texts_in
from lightning_lm.workflows.masked_diffusion.images.sources.catalog import Catalog
from lightning_lm.workflows.masked_diffusion.images.sources.columns import Columns
from lightning_lm.workflows.masked_diffusion.images.sources.layouts import resolve_images
from lightning_lm.workflows.masked_diffusion.images.sources.row_texts import Sample

_LONGEST_DEFAULT_CAPTION = 64
_SAMPLES_PER_CALL = 512


class TextImageDataModule(BaseDataModule):
    """The data module of images with captions, texts alone, images alone and interleaved samples, for diffusion.

    An image is never on both sides of the split, however many captions or copies it has.

    Args:
        train: A folder of images with a `.txt` beside each, COCO's caption JSON, WebDataset's tars, a table or `hf:`
            data set with an image and a text column, `builtin:digits` or `builtin:shapes`.
        column: The column of captions, each a text or a list of texts. By default "text", "caption" or "captions".
        image_column: The column of images. By default "file_name" or "image", or for interleaved samples "file_names"
            or "images".
        class_names: The captions, if `column` holds the numbers of classes.
        question_column: The column of questions, each a text or a list of texts. None reads no questions.
        answer_column: The column of their answers.
        image_tokenizer: "pixels", "kmeans", or the Hugging Face name or folder of a VQ model.
        image_size: What each image is scaled and cropped to: the side of a square, or [height, width].
        channels: 1 for grey, 3 for colour. By default 1 if every image of `train` is grey, and otherwise 3.
        levels: The number of values of each channel, with "pixels".
        patch_size: The side of a patch, with "kmeans".
        codebook_size: The most codes, with "kmeans".
        caption_length: The positions of each text. By default the longest training text's and one, up to 64.
        block_size: Pack whole samples into rows of up to this many tokens. By default a row is one sample.
        vocab_size: The vocabulary size of a BPE that is learned from `train`.
    """

    READS_TRAIN = frozenset({"column", "image_column"})

    image_tokenizer: ImageTokenizer
    layout: SampleLayout
    kinds = SampleKinds()
    block_size: int
    hides_lengths = True

    def __init__(
        self,
        train: str | Path = "builtin:digits",
        *,
        column: str | None = None,
        image_column: str | None = None,
        class_names: list[str] | None = None,
        image_tokenizer: str | Path = "pixels",
        image_size: int | list[int] = 8,
        channels: int | None = None,
        levels: int = 5,
        patch_size: int = 4,
        codebook_size: int = 512,
        caption_length: int | None = None,
        block_size: int | None = None,
        vocab_size: int = 1024,
        question_column: str | None = "question",
        answer_column: str = "answer",
        **kwargs: Any,
    ) -> None:
        super().__init__(train, **kwargs)
        require_at_least(2, block_size=block_size)
        require_at_least(1, caption_length=caption_length)
        self.code_settings = CodeSettings(**{field.name: self.hparams[field.name] for field in fields(CodeSettings)})
        self.columns = Columns(image_column, column, class_names, question_column, answer_column)
        self._catalogs: dict[str, Catalog] = {}
        self._samples: dict[str, DiskList[Sample]] = {}

    def resolve_sources(self, splits: tuple[str, ...] = SPLITS) -> dict[str, Source]:
        return {
            split: resolve_images(self.hparams[split], split) for split in splits if self.hparams[split] is not None
        }

    def content_hash(self, split: str) -> str | None:
        return self._catalogs[split].fingerprint if split in self.sources else None

    def prepare(self) -> dict[str, Rows]:
        self._catalogs = {split: Catalog(source, self.columns) for split, source in self.sources.items()}
        notes = [f"Found {census(one.samples)} in {one.source}." for one in self._catalogs.values()]
        for one in self._catalogs.values():
            notes += [f"The images of {table} are in {at}." for table, at in one.folders.items() if at != table.parent]
            notes += skipped_notes(one.skipped, one.source)
        self._samples = {split: catalog.samples for split, catalog in self._catalogs.items()}
        if self.holds_out_share:
            self._samples["train"], share = hold_out(self._samples["train"], self.val_share, self.seed)
            self._samples.setdefault("val", share)
            self._catalogs.setdefault("val", self._catalogs["train"])
        self.tokenizer = self.choose_tokenizer(self, self.hparams["vocab_size"])
        module = self.trainer.lightning_module if self.trainer else None
        required = getattr(module, "required_images", lambda: None)()
        if required is None:
            self.image_tokenizer = self.code_settings.fitted(self._catalogs["train"], self._images_of("train"))
        else:
            self.image_tokenizer = required.tokenizer
        if required is not None and not self.code_settings.ask_for(required.tokenizer):
            (height, width), codes = required.tokenizer.shape, required.tokenizer.codebook_size
            notes.append(
                f"The image settings are not used: the model's weights come with their own image tokenizer "
                f"({height} × {width} pixels, {codes:,} codes)."
            )
        if (end := tokenizers.end_token(self.tokenizer)) is None:
            raise UserError("The tokenizer has no end token to close a caption with. Name another.")
        notes += self._notes_on_pixels()
        usable = {split: self._usable(split) for split in self._samples if split != "predict"}
        kept = {
            split: self._samples[split].select(np.sort(self.sampled(split, own)))
            for split, own in usable.items()
            if own.any()
        }
        encoded = {split: self._encoded(samples) for split, samples in kept.items()}
        self._trained = np.unique(np.fromiter(images_in(kept["train"]), np.int64))
        self.kinds = SampleKinds.of(encoded["train"])
        if "val" in usable:  # The pictures of a validation are of held-out images too.
            self._samples["val"] = self._samples["val"].select(usable["val"])
        texts = (part for sample in encoded["train"] for part in sample if not isinstance(part, int))
        longest = max(map(len, map(text_tokens, texts)), default=0)
        length = self.hparams["caption_length"] or (required and required.layout.caption_length)
        length = length or min(longest + 1, _LONGEST_DEFAULT_CAPTION)
        self.layout = SampleLayout(len(self.tokenizer), self.image_tokenizer.cells, length, end)
        self.block_size = self.hparams["block_size"] or self.layout.cells + length
        rows: dict[str, Rows] = {split: self._rows(split, samples, notes) for split, samples in encoded.items()}
        say(*notes)
        announce(rows, "rows")
        return {**rows, "predict": self._rows_to_caption()}

    def widest_batch(self) -> tuple[dict[str, Any], str]:
        """Return a made-up batch of images with captions of the greatest length, for `estimate`."""
        self.tokenizer = tokenizer_without_data(self, self.hparams["vocab_size"])
        self.image_tokenizer = self.code_settings.unfitted()
        length = self.hparams["caption_length"] or _LONGEST_DEFAULT_CAPTION
        self.layout = SampleLayout(len(self.tokenizer), self.image_tokenizer.cells, length, end=0)
        self.block_size = self.hparams["block_size"] or self.layout.cells + length
        batch = batch_of(self, full_rows(self.block_size, with_mask=self.hparams["block_size"] is not None))
        places = torch.from_numpy(np.resize(self.layout.pair_places, self.block_size)).repeat(self.batch_size, 1)
        batch["input_ids"] = torch.where(places > 0, self.layout.text_ids, batch["input_ids"])
        batch |= {"places": places, "filler": torch.zeros_like(places, dtype=torch.bool)}
        return (
            batch,
            f"{described_rows(self, self.block_size)} Images add {self.image_tokenizer.codebook_size:,} codes.",
        )

    def learn_tokenizer(self, source: Source, kind: str, vocab_size: int) -> Any:
        texts = texts_in(self._catalogs["train"].samples)
        return tokenizers.learn_bpe(texts, vocab_size) if kind == "bpe" else tokenizers.learn_characters(texts)

    def _images_of(self, split: str) -> np.ndarray:
        return np.unique(np.fromiter(images_in(self._samples[split]), np.int64))

    def _usable(self, split: str) -> np.ndarray:
        """Return the mask of a split's samples that may be used. Captions may repeat, but images and lone texts not."""
        samples = self._samples[split]
        if split == "train":
            return np.ones(len(samples), bool)
        # Another source is compared with all of train.
        trained = self._catalogs["train"].samples if split in self.sources else self._samples["train"]
        own_pixels, trained_pixels = (
            self._catalogs[name].survey(self.image_tokenizer.size).pixel_hashes for name in (split, "train")
        )
        is_trained = np.isin(own_pixels, trained_pixels[np.fromiter(images_in(trained), np.int64)])
        overlaps = np.fromiter((any(is_trained[image] for image in images_in([one])) for one in samples), bool)
        lone_texts = np.fromiter((not isinstance(one[0], int) and len(one) == 1 for one in samples), bool)
        if lone_texts.any():
            overlaps[lone_texts] = overlapping(self._texts_of(samples.select(lone_texts)), self._texts_of(trained))
        return self.leave_out(split, overlaps, "samples")

    def _texts_of(self, samples: Iterable[Sample]) -> Passages:
        return Passages.of(tokenizers.encode(self.tokenizer, [text])[0] for text in texts_in(samples))

    def _notes_on_pixels(self) -> Iterator[str]:
        """Say what the model's channels and size take from the images."""
        tokenizer = self.image_tokenizer
        for split, source in self.sources.items():
            survey = self._catalogs[split].survey(tokenizer.size)
            if tokenizer.channels == 1 and (count := survey.has_colour.sum()):
                yield f"{count:,} colour images of {source} are read as grey, since the model has channels=1."
            if count := survey.is_cropped.sum():
                yield (
                    f"{count:,} images of {source} are cropped by more than a fifth, to the shape of "
                    f"image_size={tokenizer.size}. It may be [height, width]."
                )

    def _codes(self, catalog: Catalog) -> Path:
        tokenizer = self.image_tokenizer

        def codes() -> Iterator[np.ndarray]:
            pixels = catalog.pixels(tokenizer.size, tokenizer.channels)
            images = iter(tqdm(pixels, f"Encoding {catalog.source}", len(catalog.hashes), leave=False, delay=2))
            while batch := list(islice(images, 64)):
                yield from tokenizer.encode(np.stack(batch))

        key = [digest(catalog.hashes), tokenizer.fingerprint]
        return cached_folder("image_codes", key, lambda folder: write_store(folder, codes()))

    def _encoded(self, samples: DiskList[Sample]) -> DiskList[list[Part]]:
        encoded: DiskList[list[Part]] = DiskList()
        for at in range(0, len(samples), _SAMPLES_PER_CALL):
            batch = samples[at : at + _SAMPLES_PER_CALL]
            texts = iter(tokenizers.encode(self.tokenizer, list(texts_in(batch))))
            encoded.extend([self._encoded_part(part, texts) for part in sample] for sample in batch)
        return encoded

    def _encoded_part(self, part: str | int | dict[str, str], texts: Iterator[list[int]]) -> Part:
        if not isinstance(part, dict):
            return part if isinstance(part, int) else next(texts)
        # The question has the tokens that it has as a prompt, and the answer is what follows those.
        whole, question = next(texts), tokenizers.encode(self.tokenizer, [part["question"]])[0]
        if whole[: len(question)] != question:
            whole = question + tokenizers.encode(self.tokenizer, [f" {part['answer']}"])[0]
        return {"question": question, "answer": whole[len(question) :]}

    def _rows(self, split: str, samples: DiskList[list[Part]], notes: list[str]) -> ImageRows:
        layout, packs = self.layout, self.hparams["block_size"] is not None
        cut = 0
        for part in (part for sample in samples for part in sample if not isinstance(part, int)):
            cut += len(text_tokens(part)) > layout.caption_length
            if isinstance(part, dict) and len(part["question"]) >= layout.caption_length:
                raise UserError(
                    f"The question {tokenizers.decode(self.tokenizer, part['question'])!r:.80} of {split} has "
                    f"{len(part['question'])} tokens, which leave no room for its answer in "
                    f"caption_length={layout.caption_length}. Raise that."
                )
        if cut:
            notes.append(
                f"{cut:,} texts of {split} are longer than caption_length={layout.caption_length}, and were cut."
            )
        lengths = np.fromiter(map(layout.length, samples), int)
        if packs and lengths.max() > self.block_size:
            raise UserError(
                f"block_size={self.block_size} is too small: a sample of {split} has {lengths.max()} tokens."
            )
        return ImageRows(
            layout,
            self._codes(self._catalogs[split]),
            samples,
            row_bounds(lengths, "fit_max" if packs else 1, self.block_size),
        )

    def _rows_to_caption(self) -> ImageRows:
        split = next(split for split in ("predict", "test", "train") if split in self._samples)
        catalog = self._catalogs[split]
        named = catalog.named.select(first_of_each(text_hashes(f"{image} {name}" for name, image in catalog.named)))
        named = named.select(np.isin(np.fromiter((image for _, image in named), int), self._images_of(split)))
        samples: DiskList[list[Part]] = DiskList([image, []] for _, image in named)
        names: DiskList[str] = DiskList(name for name, _ in named)
        return ImageRows(self.layout, self._codes(catalog), samples, np.arange(len(named) + 1), names)

    def fingerprint(self) -> dict[str, Any]:
        chosen = {"channels": self.hparams["channels"] or self.image_tokenizer.channels}
        return super().fingerprint() | chosen | {"image tokenizer (content hash)": self.image_tokenizer.fingerprint}

    # What `SampleQuality` and the page ask for.

    def captioned_images(self, count: int) -> list[tuple[Image, list[str]]]:
        """Return a seeded sample of the validation images, each with all its captions."""
        return self._held_out_with(str, count)

    def questions_about_images(self, count: int) -> list[tuple[Image, str, list[str]]]:
        """Return a question for each of a seeded sample of the validation images, with all its answers."""
        found: list[tuple[Image, str, list[str]]] = []
        for image, asked in self._held_out_with(dict, count):
            question = asked[numpy_rng(self.seed, "question", len(found)).integers(len(asked))]["question"]
            found.append((image, question, [one["answer"] for one in asked if one["question"] == question]))
        return found

    def _held_out_with(self, kind: type, count: int) -> list[tuple[Image, list[Any]]]:
        def pairs() -> Iterator[tuple[int, Any]]:
            for image, *rest in self._samples.get("val", ()):
                if isinstance(image, int) and len(rest) == 1 and isinstance(rest[0], kind):
                    yield image, rest[0]

        images = np.fromiter((image for image, _ in pairs()), int)
        chosen = sorted(numpy_rng(self.seed, "captioned").permutation(images[first_of_each(images)])[:count].tolist())
        if not chosen:
            return []
        texts: dict[int, list[Any]] = {image: [] for image in chosen}
        for image, text in pairs():
            if image in texts:
                texts[image].append(text)
        pixels = self._catalogs["val"].pixels(self.image_tokenizer.size, self.image_tokenizer.channels, chosen)
        return [(as_picture(image), texts[number]) for number, image in zip(chosen, pixels, strict=True)]

    def training_images(self) -> Sequence[Image]:
        """Return the images that are trained on, as their codes decode."""
        return DecodedImages(self.image_tokenizer, TokenStore(self._codes(self._catalogs["train"])), self._trained)

    def decoded(self, images: Sequence[Image]) -> list[Image]:
        """Return what these images' codes decode to, which is the best that a model can draw them."""
        tokenizer = self.image_tokenizer
        pixels = (read_image(image, tokenizer.size, tokenizer.channels) for image in images)
        codes = [tokenizer.encode(one[None])[0] for one in pixels]
        return list(DecodedImages(tokenizer, codes, np.arange(len(codes))))

    def reconstructions(self, count: int) -> list[tuple[Image, Image]]:
        """Return images beside what they decode to. They are held out if any are, since a codebook fits its own."""
        split = "val" if "val" in self._samples and len(self._images_of("val")) else "train"
        size, channels = self.image_tokenizer.size, self.image_tokenizer.channels
        pixels = self._catalogs[split].pixels(size, channels, self._images_of(split)[:count].tolist())
        originals = list(map(as_picture, pixels))
        return list(zip(originals, self.decoded(originals), strict=True))
