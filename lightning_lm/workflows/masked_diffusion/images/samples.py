"""What can be read from a source's samples without their pixels: their parts, their kinds, and a split of them."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from lightning_lm.data.choosing import first_of_each, held_out, text_hash
from lightning_lm.data.disk_list import DiskList
from lightning_lm.errors import UserError
from lightning_lm.workflows.masked_diffusion.images.sources.row_texts import Sample


def images_in(samples: Iterable[Sample]) -> Iterator[int]:
    return (part for sample in samples for part in sample if isinstance(part, int))


def texts_in(samples: Iterable[Sample]) -> Iterator[str]:
    """Yield each text. A question and its answer are one."""
    for part in (part for sample in samples for part in sample if not isinstance(part, int)):
        yield part if isinstance(part, str) else f"{part['question']} {part['answer']}"


def census(samples: Iterable[Sample]) -> str:
    """Return how many samples there are of each kind, in words. The first three kinds are always named."""
    counts = Counter(dict.fromkeys(["pair", "lone text", "lone image"], 0))
    counts.update(map(_kind, samples))
    *others, last = (f"{count:,} {kind}{'s' * (count != 1)}" for kind, count in counts.items())
    return f"{', '.join(others)} and {last}"


def _kind(sample: Sample) -> str:
    match sample:
        case (*_, dict()):
            return "question"
        case (int(), str()):
            return "pair"
        case (str(),):
            return "lone text"
        case (int(),):
            return "lone image"
    return "interleaved sample"


def hold_out(samples: DiskList[Sample], share: float, seed: int) -> tuple[DiskList[Sample], DiskList[Sample]]:
    """Hold out by image, and a text alone by its words. A sample goes with all its images, or with none."""
    from scipy.sparse import coo_array, csgraph

    firsts, links = array("q"), array("q")  # Each sample's first unit, and pairs of images that share a sample.
    for sample in samples:
        first, *others = list(images_in([sample])) or [~text_hash(next(texts_in([sample])))]
        firsts.append(first)
        links.extend(image for other in others for image in (first, other))
    units, numbers = np.unique(np.r_[firsts, links], return_inverse=True)
    own, pairs = numbers[: len(firsts)], numbers[len(firsts) :].reshape(-1, 2)
    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(len(units), len(units)))
    component = csgraph.connected_components(graph, directed=False)[1][own]
    distinct = component[first_of_each(own)]
    held = np.isin(component, distinct[held_out(len(distinct), share, seed, "different sample")])
    if held.all():
        raise UserError(
            f"val_share={share} leaves nothing to train on: samples that share an image are held out together. Give "
            "more images, or a val source."
        )
    return samples.select(~held), samples.select(held)
