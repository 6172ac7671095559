"""A store from the shards and filters of the paper's own tools (KempnerInstitute/llm_uncertainty).

A shard is a pickled dict of document id → [T, d] states after the last norm, or → logits if its name has no `_emb`.
Each model has a folder of them. A filter maps each document id to a bool for each of its first 2,048 tokens.
"""

import json
import re
import reprlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_lm.console import say
from lightning_lm.data.cache import digest
from lightning_lm.data.formats.lines import require_text
from lightning_lm.data.sources import hash_file
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.files import folder_written_aside, require_free_folder
from lightning_lm.models.foreign_pickles import load_plain_pickle
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.workflows.distance_head import stores
from lightning_lm.workflows.distance_head.lm_head import CachedHead, compare_rows
from lightning_lm.workflows.distance_head.store import UNKNOWN_TOKEN, Store, record_types, require_room, written_records
from lightning_lm.workflows.distance_head.windows import FINAL

_LONGEST_DOCUMENT = 2048
_SHARD_BYTES = 2**25
_SHARD_NAME = re.compile(r".+?(_emb)?_(\d+)\.pickle(?:\.xz)?", re.IGNORECASE)


def import_shards(
    small_shards: str | Path,
    large_shards: str | Path,
    to: str | Path,
    small_model: str | Path,
    large_model: str | Path,
    small_revision: str | None = None,
    large_revision: str | None = None,
    filter_file: str | Path | None = None,
    prompts: str | Path | None = None,
    top_k: int | None = None,
    device: str = "cpu",
) -> None:
    """Convert shards from the tools of Ahdritz et al. (2024) to a store, which `DistanceHeadDataModule` reads.

    Args:
        small_shards: The small model's folder of shards.
        large_shards: The large model's folder. Its documents may be divided among the shards in another way.
        to: A new or empty folder for the store.
        small_model: The Hugging Face name or folder of the model that made the shards. Its LM head is used.
        large_model: The Hugging Face name or folder of the large model.
        small_revision: The small model's branch, tag or commit.
        large_revision: The large model's branch, tag or commit.
        filter_file: A `filter.pickle`: only the tokens that it marks are kept.
        prompts: The JSON file of document id → text that the shards were made from. Shards hold no tokens, so without
            it there is no token baseline, deferral curve or balance by token.
        top_k: Also store the large model's most likely tokens.
        device: Where the heads run.
    """
    require_at_least(1, top_k=top_k)
    for name, file in {"filter_file": filter_file, "prompts": prompts}.items():
        if file is not None and not Path(file).is_file():
            raise UserError(f"{name}={str(file)!r}: no such file. Name one, or leave it out.")
    require_free_folder(Path(to))
    models = {
        "small": Pretrained(str(small_model), small_revision),
        "large": Pretrained(str(large_model), large_revision),
    }
    tokenizer = stores.shared_tokenizer(models)
    small = _ShardFolder(Path(small_shards), models["small"], len(tokenizer), device)
    large = _ShardFolder(Path(large_shards), models["large"], len(tokenizer), device)
    masks = _tensor_dict(Path(filter_file)) if filter_file else None
    texts = _read_prompts(Path(prompts)) if prompts else None
    widths = {FINAL if small.holds_states else "logits": small.width}
    parts = record_types(widths, top_k)
    shard_rows: list[int] = []
    ids: list[str] = []

    def documents() -> Iterator[dict[str, np.ndarray]]:
        empty = 0
        for name, own in tqdm(small.documents(), "Importing", unit=" documents", delay=2):
            other = large.document(name)
            if len(own) != len(other):
                raise UserError(
                    f"Document {name!r} has {len(own)} tokens in {small.path} and {len(other)} in {large.path}."
                )
            kept = np.arange(len(own)) if masks is None or not len(own) else _kept_rows(masks, name, len(own))
            empty += not len(own)
            if not len(kept):
                continue
            tokens = _tokens(texts, name, len(own), tokenizer)
            rows = {"token": tokens[kept], "next_token": tokens[kept + 1], "position": kept + 1, "context": 0 * kept}
            states, theirs = own[kept].float(), other[kept].float()
            rows |= compare_rows(small.reader(states), large.reader(theirs), rows["next_token"], len(tokenizer), top_k)
            yield rows | {
                "document": np.full(len(kept), len(ids)),
                next(iter(widths)): states[:, : small.width].numpy(),
            }
            ids.append(str(name))
        if unpaired := large.unpaired():
            raise UserError(f"Document {unpaired[0]!r} is in {large.path} but not in {small.path}. Add its shard.")
        if empty:
            say(f"Skipped {empty:,} empty documents.")

    with folder_written_aside(Path(to)) as folder:
        for group in _groups(documents(), _SHARD_BYTES // parts["states"].itemsize):
            rows = sum(len(document["token"]) for document in group)
            require_room(folder, rows * sum(kind.itemsize for kind in parts.values()))
            for part, kind in parts.items():
                with written_records(folder / Store.file_name(part, len(shard_rows)), kind, rows) as records:
                    for column in kind.names or ():
                        pieces = [document[column] for document in group]
                        np.concatenate(pieces, out=records[column], casting="same_kind")
            shard_rows.append(rows)
        if not shard_rows:
            raise UserError("The shards hold no token, or the filter keeps none.")
        files = [*small.files, *large.files, *(Path(file) for file in (filter_file, prompts) if file)]
        Store.write_manifest(
            folder,
            identity=stores.models_identity(models, tokenizer)
            | {"data (content hash)": digest(*map(hash_file, files))},
            models={role: model.pinned() for role, model in models.items()},
            widths=widths,
            top_k=top_k,
            block_size=min(_LONGEST_DOCUMENT, stores.shortest_context(models) or _LONGEST_DOCUMENT),
            shard_rows=shard_rows,
        )
        (folder / "document_ids.json").write_text(json.dumps(ids))


class _ShardFolder:
    def __init__(self, path: Path, model: Pretrained, vocabulary: int, device: str) -> None:
        named = [(match, file) for file in path.glob("*") if (match := _SHARD_NAME.fullmatch(file.name))]
        if len({bool(match[1]) for match, _ in named}) != 1:
            raise UserError(f"{path}: expected shards named like wiki_pythia_70m_emb_0.pickle, all with _emb or none.")
        self.path, self.model, self.device = path, model, device
        self.files = [file for _, file in sorted(named, key=lambda pair: int(pair[0][2]))]
        self.holds_states = bool(named[0][0][1])
        self.head = CachedHead(model, vocabulary).head(device) if self.holds_states else None
        self.width = self.head.weight.shape[1] if self.head else vocabulary
        self._shard = lru_cache(maxsize=1)(_tensor_dict)
        self._unread = iter(self.files)
        self._file_of: dict[Any, Path] = {}
        self._taken: set[Any] = set()

    def documents(self) -> Iterator[tuple[Any, Tensor]]:
        while (names := self._index_next()) is not None:
            for name in names:
                yield name, self.document(name)

    def document(self, name: Any) -> Tensor:
        while name not in self._file_of:
            if self._index_next() is None:
                raise UserError(f"Document {name!r} is in no shard of {self.path}. Add its shard.")
        self._taken.add(name)
        states = self._shard(self._file_of[name])[name].detach()[:_LONGEST_DOCUMENT]
        if states.ndim < 2 or not len(states):  # The original's empty documents have one dimension.
            return torch.empty(0, self.width)
        if states.ndim > 2 or (states.shape[1] != self.width if self.head else states.shape[1] < self.width):
            raise UserError(
                f"Document {name!r} of {self._file_of[name]} has the shape {list(states.shape)}: expected "
                f"[tokens, {self.width}] from {self.model.label}. Name the model that made the shards."
            )
        return states

    def reader(self, states: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        return states.to(self.device), self.head or torch.nn.Identity()

    def unpaired(self) -> list[Any]:
        while self._index_next() is not None:
            pass
        return [name for name in self._file_of if name not in self._taken]

    def _index_next(self) -> list[Any] | None:
        """Index the next shard and return its ids, or None after the last shard."""
        if (file := next(self._unread, None)) is None:
            return None
        names = list(self._shard(file))
        if twice := [name for name in names if name in self._file_of]:
            raise UserError(f"Document {twice[0]!r} is in both {self._file_of[twice[0]]} and {file}. Remove one.")
        self._file_of |= dict.fromkeys(names, file)
        return names


def _tensor_dict(file: Path) -> dict[Any, Tensor]:
    content = load_plain_pickle(file)
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise UserError(f"{file}: expected a dictionary of document id → tensor.")
    return content


def _kept_rows(masks: dict[Any, Tensor], name: Any, length: int) -> np.ndarray:
    if name not in masks or masks[name].shape != (length,):
        raise UserError(
            f"The filter has no mask of {length} tokens for document {name!r}. Name these shards' own filter."
        )
    return masks[name].nonzero()[:, 0].numpy()


def _read_prompts(file: Path) -> dict[str, Any]:
    expected = "expected a JSON object of document id → text"
    try:
        texts = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{file} cannot be read ({error}): {expected}.") from error
    if not isinstance(texts, dict):
        raise UserError(f"{file} holds {reprlib.repr(texts)}: {expected}.")
    for name, text in texts.items():
        if isinstance(text, str):
            require_text(text, f"{file}, document {name!r}")
    return texts


def _tokens(texts: dict[str, Any] | None, name: Any, length: int, tokenizer: Any) -> np.ndarray:
    """Return a document's tokens, one more than its rows. The last is unknown, unless the text was cut there."""
    tokens = np.full(length + 1, UNKNOWN_TOKEN)
    if texts is not None:
        text = texts.get(str(name))
        found = tokenizer(text, verbose=False)["input_ids"] if isinstance(text, str) else []
        if min(len(found), _LONGEST_DOCUMENT) != length:
            raise UserError(
                f"Document {name!r} has {length} tokens in the shards and {len(found)} in the prompts. "
                "Name the prompts that the shards were made from, or none."
            )
        tokens[: len(found)] = found[: length + 1]
    return tokens


def _groups(documents: Iterator[dict[str, np.ndarray]], rows: int) -> Iterator[list[dict[str, np.ndarray]]]:
    group, size = [], 0
    for document in documents:
        group.append(document)
        size += len(document["token"])
        if size >= rows:
            yield group
            group, size = [], 0
    if group:
        yield group
