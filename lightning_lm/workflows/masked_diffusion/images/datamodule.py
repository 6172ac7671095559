"""Images with captions, texts alone, images alone and interleaved samples, in rows for one diffusion model."""

import json
from array import array
from collections.abc import Iterable, Iterator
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
from lightning_lm.data.choosing import first_of_each, held_out, text_hash, text_hashes
from lightning_lm.data.datamodule import SPLITS, BaseDataModule, announce, skipped_notes
from lightning_lm.data.disk_list import DiskList
from lightning_lm.data.images import as_picture
from lightning_lm.data.overlap import Passages, overlapping
from lightning_lm.data.packing import row_bounds
from lightning_lm.data.sampler import Rows
from lightning_lm.data.sources import Source
from lightning_lm.data.store import TokenStore, write_store
from lightning_lm.data.widest import batch_of, described_rows, full_rows, tokenizer_without_data
from lightning_lm.errors import UserError, require_at_least, require_choice
from lightning_lm.files import write_json
from lightning_lm.randomness import numpy_rng
from lightning_lm.workflows.masked_diffusion.images import image_tokenizers
from lightning_lm.workflows.masked_diffusion.images.catalog import Catalog, Columns, Sample, resolve_images
from lightning_lm.workflows.masked_diffusion.images.image_tokenizers import (
    ImageTokenizer,
    KMeansPatches,
    PixelLevels,
    PretrainedVQ,
)
from lightning_lm.workflows.masked_diffusion.images.rows import ImageRows, SampleLayout
from lightning_lm.workflows.masked_diffusion.images.vq_models import vq_shape

_LONGEST_DEFAULT_CAPTION = 64
_MOST_PIXEL_CODES = 2**16
_SAMPLES_PER_CALL = 512


def _parts(samples: Iterable[Sample], kind: type) -> Iterator[Any]:
    """Yield the samples' texts (`str`) or the numbers of their images (`int`)."""
    return (part for sample in samples for part in sample if isinstance(part, kind))


def _require_few_pixel_codes(levels: int, channels: int) -> None:
    if levels > 256 or levels**channels > _MOST_PIXEL_CODES:
        raise UserError(f"levels={levels} with {channels} channels: expected at most 256 in grey, and 40 in colour.")


class TextImageDataModule(BaseDataModule):
    """An image is never on both sides of the split, however many captions or copies it has.

    Args:
        train: A folder of images with `metadata.csv` or `metadata.jsonl`, a table or `hf:` data set with an image and
            a text column, or `builtin:digits`.
        column: The column of captions, each a text or a list of texts. By default "text", "caption" or "captions".
        image_column: By default "file_name" or "image", or for interleaved samples "file_names" or "images".
        class_names: The captions, if `column` holds the numbers of classes.
        image_tokenizer: "pixels", "kmeans", or the Hugging Face name or folder of a VQ model.
        image_size: The side of the square that each image is scaled and cropped to.
        channels: 1 for grey, 3 for colour. By default 1 if every image of `train` is grey, and otherwise 3.
        levels: For "pixels": the values of each channel.
        patch_size: For "kmeans": the side of a patch.
        codebook_size: For "kmeans": the most codes.
        caption_length: The positions of each text. By default the longest training text's and one, up to 64.
        block_size: Pack whole samples into rows of up to this many tokens. By default a row is one sample.
        vocab_size: Of a BPE that is learned from `train`.
    """

    READS_TRAIN = frozenset({"column", "image_column"})

    image_tokenizer: ImageTokenizer
    layout: SampleLayout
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
        image_size: int = 8,
        channels: int | None = None,
        levels: int = 5,
        patch_size: int = 4,
        codebook_size: int = 512,
        caption_length: int | None = None,
        block_size: int | None = None,
        vocab_size: int = 1024,
        **kwargs: Any,
    ) -> None:
        super().__init__(train, **kwargs)
        require_choice("channels", channels, (1, 3, None))
        require_at_least(2, levels=levels, codebook_size=codebook_size, block_size=block_size)
        require_at_least(1, image_size=image_size, patch_size=patch_size, caption_length=caption_length)
        if image_tokenizer == "kmeans" and image_size % patch_size:
            raise UserError(f"patch_size={patch_size} must divide image_size={image_size}.")
        if image_tokenizer == "pixels":
            _require_few_pixel_codes(levels, channels or 1)
        self.columns = Columns(image_column, column, class_names)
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
        notes = [note for one in self._catalogs.values() for note in skipped_notes(one.skipped, one.source)]
        self._samples = {split: catalog.samples for split, catalog in self._catalogs.items()}
        if self.holds_out_share:
            self._samples["train"], share = self._hold_out(self._samples["train"])
            self._samples.setdefault("val", share)
            self._catalogs.setdefault("val", self._catalogs["train"])
        self.tokenizer = self.choose_tokenizer(self, self.hparams["vocab_size"])
        module = self.trainer.lightning_module if self.trainer else None
        required = getattr(module, "required_images", lambda: None)()
        self.image_tokenizer = self._fit_image_tokenizer() if required is None else required.tokenizer
        if required is not None and not self._asked_for(required.tokenizer):
            size, codes = required.tokenizer.size, required.tokenizer.codebook_size
            notes.append(
                f"The image settings are not used: the model's weights come with their own image tokenizer "
                f"({size} × {size} pixels, {codes:,} codes)."
            )
        if (end := tokenizers.end_token(self.tokenizer)) is None:
            raise UserError("The tokenizer has no end token to close a caption with. Name another.")
        notes += self._notes_on_colour()
        usable = {split: self._usable(split) for split in self._samples if split != "predict"}
        encoded = {split: self._encoded(split, own) for split, own in usable.items() if own.any()}
        if "val" in usable:  # The pictures of a validation are of held-out images too.
            self._samples["val"] = self._samples["val"].select(usable["val"])
        longest = max(
            (len(part) for sample in encoded["train"] for part in sample if not isinstance(part, int)), default=0
        )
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
        self.image_tokenizer = self._unfitted_image_tokenizer()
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

    def _unfitted_image_tokenizer(self) -> ImageTokenizer:
        """Return one with the grid and the most codes that the settings allow. Images are in colour unless they say."""
        name, size, channels = (
            self.hparams["image_tokenizer"],
            self.hparams["image_size"],
            self.hparams["channels"] or 3,
        )
        if name == "pixels":
            fits_colour = self.hparams["levels"] ** channels <= _MOST_PIXEL_CODES
            return PixelLevels(size, channels if fits_colour else 1, self.hparams["levels"])
        if name == "kmeans":
            patches = np.zeros((self.hparams["codebook_size"], 0), np.uint8)
            return KMeansPatches(size, channels, self.hparams["patch_size"], patches)
        side, codes = vq_shape(name)
        return PretrainedVQ(size, channels, name, commit="", side=side, codes=codes, patches=None)

    def learn_tokenizer(self, source: Source, kind: str, vocab_size: int) -> Any:
        texts = _parts(self._catalogs["train"].samples, str)
        return tokenizers.learn_bpe(texts, vocab_size) if kind == "bpe" else tokenizers.learn_characters(texts)

    def _hold_out(self, samples: DiskList[Sample]) -> tuple[DiskList[Sample], DiskList[Sample]]:
        """Hold out by image, and a text alone by its words. A sample goes with all its images, or with none."""
        from scipy.sparse import coo_array, csgraph

        firsts, links = array("q"), array("q")  # Each sample's first unit, and pairs of images that share a sample.
        for sample in samples:
            first, *others = [part for part in sample if isinstance(part, int)] or [~text_hash(str(sample[0]))]
            firsts.append(first)
            links.extend(image for other in others for image in (first, other))
        units, numbers = np.unique(np.r_[firsts, links], return_inverse=True)
        own, pairs = numbers[: len(firsts)], numbers[len(firsts) :].reshape(-1, 2)
        graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(len(units), len(units)))
        component = csgraph.connected_components(graph, directed=False)[1][own]
        distinct = component[first_of_each(own)]
        held = np.isin(component, distinct[held_out(len(distinct), self.val_share, self.seed, "different sample")])
        if held.all():
            raise UserError(
                f"val_share={self.val_share} leaves nothing to train on: samples that share an image are held out "
                "together. Give more images, or a val source."
            )
        return samples.select(~held), samples.select(held)

    def _images_of(self, split: str) -> np.ndarray:
        return np.unique(np.fromiter(_parts(self._samples[split], int), np.int64))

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
        is_trained = np.isin(own_pixels, trained_pixels[np.fromiter(_parts(trained, int), np.int64)])
        overlaps = np.fromiter((any(is_trained[image] for image in _parts([one], int)) for one in samples), bool)
        lone_texts = np.fromiter((isinstance(one[0], str) and len(one) == 1 for one in samples), bool)
        if lone_texts.any():
            overlaps[lone_texts] = overlapping(self._texts_of(samples.select(lone_texts)), self._texts_of(trained))
        return self.leave_out(split, overlaps, "samples")

    def _texts_of(self, samples: Iterable[Sample]) -> Passages:
        return Passages.of(tokenizers.encode(self.tokenizer, [text])[0] for text in _parts(samples, str))

    def _notes_on_colour(self) -> list[str]:
        if self.image_tokenizer.channels > 1:
            return []
        notes = []
        for split, source in self.sources.items():
            if count := self._catalogs[split].survey(self.image_tokenizer.size).has_colour.sum():
                notes.append(f"{count:,} colour images of {source} are read as grey, since the model has channels=1.")
        return notes

    def _asked_for(self, tokenizer: ImageTokenizer) -> bool:
        name, size = self.hparams["image_tokenizer"], self.hparams["image_size"]
        channels = self.hparams["channels"] or tokenizer.channels
        if name == "pixels":
            return tokenizer == PixelLevels(size, channels, self.hparams["levels"])
        if (tokenizer.size, tokenizer.channels) != (size, channels):
            return False
        if name == "kmeans":
            return isinstance(tokenizer, KMeansPatches) and tokenizer.side == self.hparams["patch_size"]
        return isinstance(tokenizer, PretrainedVQ) and tokenizer.name in (name, str(Path(name).resolve()))

    def _fit_image_tokenizer(self) -> ImageTokenizer:
        name, size = self.hparams["image_tokenizer"], self.hparams["image_size"]
        catalog, images = self._catalogs["train"], self._images_of("train")
        if not len(images):
            raise UserError(f"{catalog.source} leaves no image to train on. For text, use MaskedDiffusionDataModule.")
        is_grey = name in ("pixels", "kmeans") and not catalog.survey(size).has_colour.any()
        channels = self.hparams["channels"] or (1 if is_grey else 3)
        if name == "pixels":
            _require_few_pixel_codes(self.hparams["levels"], channels)
            return PixelLevels(size, channels, self.hparams["levels"])
        fitted_on = numpy_rng("images").permutation(images)[: image_tokenizers.images_to_fit(size, channels)].tolist()
        pixels = catalog.pixels(size, channels, fitted_on)
        if name != "kmeans":
            return PretrainedVQ.fit(name, size, channels, pixels)
        settings = self.hparams["patch_size"], self.hparams["codebook_size"]

        def build(folder: Path) -> None:
            write_json(folder / "patches.json", KMeansPatches.fit(pixels, *settings).state())

        folder = cached_folder("patches", [[catalog.hashes[at] for at in fitted_on], size, channels, settings], build)
        return image_tokenizers.restore_image_tokenizer(json.loads((folder / "patches.json").read_bytes()))

    def _codes(self, catalog: Catalog) -> Path:
        tokenizer = self.image_tokenizer

        def codes() -> Iterator[np.ndarray]:
            pixels = catalog.pixels(tokenizer.size, tokenizer.channels)
            images = iter(tqdm(pixels, f"Encoding {catalog.source}", len(catalog.hashes), leave=False, delay=2))
            while batch := list(islice(images, 64)):
                yield from tokenizer.encode(np.stack(batch))

        key = [digest(catalog.hashes), tokenizer.fingerprint]
        return cached_folder("image_codes", key, lambda folder: write_store(folder, codes()))

    def _encoded(self, split: str, usable: np.ndarray) -> DiskList[list[list[int] | int]]:
        kept = self._samples[split].select(np.sort(self.sampled(split, usable)))
        encoded: DiskList[list[list[int] | int]] = DiskList()
        for at in range(0, len(kept), _SAMPLES_PER_CALL):
            samples = kept[at : at + _SAMPLES_PER_CALL]
            texts = list(_parts(samples, str))
            tokens = iter(tokenizers.encode(self.tokenizer, texts))
            encoded.extend([part if isinstance(part, int) else next(tokens) for part in one] for one in samples)
        return encoded

    def _rows(self, split: str, samples: DiskList[list[list[int] | int]], notes: list[str]) -> ImageRows:
        layout, packs = self.layout, self.hparams["block_size"] is not None
        if cut := sum(
            len(part) > layout.caption_length for one in samples for part in one if not isinstance(part, int)
        ):
            notes.append(
                f"{cut:,} texts of {split} are longer than caption_length={layout.caption_length}, and were cut."
            )
        lengths = np.fromiter(
            (sum(layout.cells if isinstance(p, int) else layout.caption_length for p in one) for one in samples), int
        )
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
        samples: DiskList[list[list[int] | int]] = DiskList([image, []] for _, image in named)
        names: DiskList[str] = DiskList(name for name, _ in named)
        return ImageRows(self.layout, self._codes(catalog), samples, np.arange(len(named) + 1), names)

    def fingerprint(self) -> dict[str, Any]:
        chosen = {"channels": self.hparams["channels"] or self.image_tokenizer.channels}
        return super().fingerprint() | chosen | {"image tokenizer (content hash)": self.image_tokenizer.fingerprint}

    def captioned_images(self, count: int) -> list[tuple[Image, list[str]]]:
        """Return a seeded sample of the validation images, each with all its captions."""

        def pairs() -> Iterator[tuple[int, str]]:
            for image, *rest in self._samples.get("val", ()):
                if isinstance(image, int) and len(rest) == 1 and isinstance(rest[0], str):
                    yield image, rest[0]

        images = np.fromiter((image for image, _ in pairs()), int)
        chosen = sorted(numpy_rng(self.seed, "captioned").permutation(images[first_of_each(images)])[:count].tolist())
        captions: dict[int, list[str]] = {image: [] for image in chosen}
        for image, caption in pairs():
            if image in captions:
                captions[image].append(caption)
        pixels = (
            self._catalogs["val"].pixels(self.image_tokenizer.size, self.image_tokenizer.channels, chosen)
            if chosen
            else ()
        )
        return [(as_picture(image), captions[number]) for number, image in zip(chosen, pixels, strict=True)]

    def reconstructions(self, count: int) -> list[tuple[Image, Image]]:
        """Images beside what their codes decode to. They are held out if any are, since a codebook fits its own."""
        split = "val" if "val" in self._samples and len(self._images_of("val")) else "train"
        catalog, tokenizer, chosen = (
            self._catalogs[split],
            self.image_tokenizer,
            self._images_of(split)[:count].tolist(),
        )
        store = TokenStore(self._codes(catalog))
        decoded = tokenizer.decode(np.stack([store[number] for number in chosen])) if chosen else ()
        pairs = zip(catalog.pixels(tokenizer.size, tokenizer.channels, chosen), decoded, strict=True)
        return [(as_picture(original), as_picture(again)) for original, again in pairs]
