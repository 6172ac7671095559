"""Runs two models over text once, and serves the small one's states with what the large one said."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from lightning_lm.console import say
from lightning_lm.data.cache import digest
from lightning_lm.data.corpus import TextReader
from lightning_lm.data.datamodule import BaseDataModule, ListedRows
from lightning_lm.data.disk_list import DiskList
from lightning_lm.data.reader import DocumentUnit, read_texts
from lightning_lm.data.sampler import Rows
from lightning_lm.data.sources import Source, resolve_source
from lightning_lm.data.widest import batch_of
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.models.loading import DType, Quantization
from lightning_lm.randomness import numpy_rng
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.workflows.distance_head import stores
from lightning_lm.workflows.distance_head.made_up import MadeUpStore, weight_bytes
from lightning_lm.workflows.distance_head.model_pass import ModelPass, PassPlan
from lightning_lm.workflows.distance_head.overlap import overlapping_tokens
from lightning_lm.workflows.distance_head.rows import TokenRows
from lightning_lm.workflows.distance_head.selection import SELECTION_COLUMNS, Balance, Selection
from lightning_lm.workflows.distance_head.store import Store, TokenTable
from lightning_lm.workflows.distance_head.targets import TARGET_COLUMNS, Target
from lightning_lm.workflows.distance_head.windows import FINAL


class DistanceHeadDataModule(BaseDataModule):
    """The data module of a distance head: a small model's hidden states, with what a large model predicted.

    A row is one token. `train`, `val`, `test` and each domain may also be the folder of a finished store.

    Args:
        train: A file, folder, glob, `hf:NAME[@REVISION][:CONFIG][:SPLIT]` or `builtin:NAME`.
        small_model: The model that is probed: a Hugging Face name or folder.
        large_model: The model that stands in for the truth. It must have the same tokenizer.
        third_model: A model whose final states are stored too, for the module's `inputs="third"`.
        small_revision: The small model's branch, tag or commit, such as Pythia's "step1000".
        large_revision: The large model's branch, tag or commit.
        third_revision: The third model's branch, tag or commit.
        dtype: The type that the models run in. States are stored in float32.
        quantization: Load the large model in "8bit" or "4bit".
        device_map: Spread the large model over devices, as in transformers: "auto", or a map.
        layers: The small model's layers to store: 0 is the embeddings, n follows n blocks. "final" always is.
        top_k: Store the large model's most likely tokens, for the target "large_distribution".
        store: A folder for the stores. By default they are kept in the cache.
        domains: More test sources, by name. Each is reported as `test_<name>/`.
        column: The column that holds the documents.
        documents: What one document of a plain text file is.
        block_size: The tokens of a window. By default the shortest context, up to 1,024.
        max_tokens: The most tokens of each source, in documents from all over it.
        max_document_tokens: The most tokens from the start of each document.
        fold: Which `val_share` of the shuffled documents is held out: 0, 1, 2 and so on do not overlap.
        balance: Keep as many rows of each class: in all ("class"), or for each input token ("token").
        balance_entropy: Also balance inside each stretch of the small model's entropy of this width.
        thin_high_entropy: Train on a row whose large entropy Hl is above 1 with probability 1/Hl³.
        batch_size: Rows in a training batch on each device.
    """

    RESUMABLE = BaseDataModule.RESUMABLE | {"store", "device_map", "domains"}
    LEAVES_SPLIT = BaseDataModule.LEAVES_SPLIT | {"balance", "balance_entropy", "max_rows", "layers", "top_k"}
    READS_TRAIN = frozenset({"column", "documents", "max_tokens", "max_document_tokens"})
    DIVIDES_TRAIN = BaseDataModule.DIVIDES_TRAIN | {"fold"}

    def __init__(
        self,
        train: str | Path = "builtin:python-docs",
        small_model: str | Path = "distilbert/distilgpt2",
        large_model: str | Path = "openai-community/gpt2",
        third_model: str | Path | None = None,
        small_revision: str | None = None,
        large_revision: str | None = None,
        third_revision: str | None = None,
        dtype: DType = "float32",
        quantization: Quantization | None = None,
        device_map: str | dict[str, int | str] | None = None,
        layers: list[int | Literal["final"]] | None = None,
        top_k: int | None = None,
        store: str | Path | None = None,
        domains: dict[str, str] | None = None,
        column: str | None = None,
        documents: DocumentUnit = "lines",
        block_size: int | None = None,
        max_tokens: int | None = None,
        max_document_tokens: int | None = None,
        fold: int = 0,
        balance: Balance = "none",
        balance_entropy: float | None = None,
        thin_high_entropy: bool = False,
        batch_size: int = 256,
        **kwargs: Any,
    ) -> None:
        super().__init__(train=train, batch_size=batch_size, **kwargs)
        require_at_least(2, block_size=block_size, max_tokens=max_tokens, max_document_tokens=max_document_tokens)
        require_at_least(2, max_rows=self.row_limit("train"), max_eval_rows=self.row_limit("val"))
        require_at_least(1, top_k=top_k)
        require_at_least(0, fold=fold)
        if fold and (self.hparams["val"] is not None or not self.val_share):
            raise UserError(f"fold={fold} picks a share of train to hold out. Leave val out, and set a val_share.")
        if self.hparams["tokenizer"] is not None:
            raise UserError("tokenizer cannot be chosen here: it is the one that both models share. Leave it out.")
        if wrong := [name for name in domains or {} if not re.fullmatch(r"[\w-]+", name) or name.endswith("natural")]:
            raise UserError(f"domains has the name {wrong[0]!r}: expected letters, digits, - and _, but not 'natural'.")
        self.layers: list[int | str] = list(dict.fromkeys(layers)) if layers else [FINAL]
        self.reader = TextReader(column, documents, "nothing", max(1, self.num_workers))
        self.selection = Selection(balance, balance_entropy, thin_high_entropy, self.seed)
        self.stores: dict[str, Store] = {}
        self.tokens: dict[str, TokenRows] = {}  # Every token of each split, before any target selects among them.
        self._said: list[str] = []

    # The stores.

    def resolve_sources(self, splits: tuple[str, ...] = ()) -> dict[str, Source]:
        given = {split: self.hparams[split] for split in ("train", "val", "test", "predict")}
        given |= {f"test_{name}": source for name, source in (self.hparams["domains"] or {}).items()}
        return {name: _resolve(source, name) for name, source in given.items() if source is not None}

    def content_hash(self, split: str) -> str | None:
        hashes = {name: source.fingerprint for name, source in self.sources.items() if name.startswith(split)}
        return digest(hashes) if hashes else None

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | stores.models_identity(self.models, self.tokenizer)

    def setup(self, stage: str | None = None) -> None:
        if stage == "predict":  # Only the small model runs, and that is the module's.
            self._name_models()
            source = self.source_to_predict()
            if stores.is_store(source.spec):
                raise UserError(f"{source.spec} is a store, and holds no text to score. Set predict to a text source.")
            texts = read_texts(source, self.reader.column, self.reader.documents)
            self.rows["predict"] = ListedRows("texts", DiskList(texts))
            return
        super().setup(stage)

    def prepare(self) -> dict[str, Rows]:
        self._name_models()
        options, maker = self.hparams, self._store_maker()
        sources = {name: source for name, source in self.sources.items() if name != "predict"}
        self.stores = {
            name: maker.open(source.spec) for name, source in sources.items() if stores.is_store(source.spec)
        }
        plans = {name: self._plan_pass(sources[name], maker.block_size) for name in sources if name not in self.stores}
        for store in self.stores.values():
            store.verify()
        held_out = self._held_out(plans["train"].documents if "train" in plans else None)
        limits = {name: options[name] for name in ("column", "documents", "max_tokens", "max_document_tokens")}
        for name, plan in plans.items():
            self.stores[name] = maker.create(name, plan, {"data (content hash)": sources[name].fingerprint, **limits})
        device = self.trainer.strategy.root_device if self.trainer else torch.accelerator.current_accelerator(True)
        model_pass = ModelPass(self.models, len(self.tokenizer), device or torch.device("cpu"), options["device_map"])
        model_pass.fill([(self.stores[name], plan) for name, plan in plans.items()], maker.root)
        for name in plans:
            self.stores[name].verify()
        self.tokens = self._split(held_out)
        return dict(self.tokens)

    def widest_batch(self) -> tuple[dict[str, Any], str]:
        """Return a made-up batch of stored tokens, for `estimate`. No model runs."""
        self._name_models()
        maker = self._store_maker()
        store = MadeUpStore(maker.widths, maker.top_k, maker.block_size)
        self.stores, self.tokens = {"train": store}, {"train": store.labelled_rows()}
        largest = max(map(weight_bytes, self.models.values()))
        return batch_of(self, self.tokens["train"]), (
            f"This is the probe's training alone, on {self.batch_size:,} tokens a batch. The pass that fills the store "
            f"before it holds one language model at a time, and the largest has {largest / 1e9:,.1f} GB of weights."
        )

    def _name_models(self) -> None:
        options = self.hparams
        trusted = getattr(self.trainer and self.trainer.lightning_module, "trust_remote_code", False)
        self.models = {
            role: Pretrained(
                options[f"{role}_model"],
                options[f"{role}_revision"],
                options["dtype"],
                options["quantization"] if role == "large" else None,
                trusted,
            )
            for role in ("small", "large", "third")
            if options[f"{role}_model"] is not None
        }
        self.tokenizer = stores.shared_tokenizer(self.models)

    def _store_maker(self) -> stores.StoreMaker:
        options, small, large = self.hparams, self.models["small"], self.models["large"]
        if (small.commit, small.quantization) == (large.commit, large.quantization):
            raise UserError(f"small_model and large_model are both {small.label!r}. Name two different models.")
        if options["device_map"] is not None and self.trainer and self.trainer.world_size > 1:
            raise UserError("device_map spreads one process's model over the GPUs. Set the Trainer's devices to 1.")
        if (options["top_k"] or 0) >= len(self.tokenizer):
            raise UserError(f"top_k={options['top_k']}: expected fewer than the {len(self.tokenizer):,} tokens.")
        widths = stores.state_widths(small, self.layers)
        if "third" in self.models:
            widths["third"] = stores.state_widths(self.models["third"], [])[FINAL]
        block_size = stores.window_size(self.models, options["block_size"])
        folder = None if options["store"] is None else Path(options["store"])
        if module := self.trainer and self.trainer.lightning_module:  # Its mistakes, too, before the long pass.
            getattr(module, "require_fits", lambda *_: None)(self)
        return stores.StoreMaker(self.models, self.tokenizer, widths, block_size, options["top_k"], folder)

    def _plan_pass(self, source: Source, block_size: int) -> PassPlan:
        corpus = self.reader.tokenize(source, self.tokenizer)
        plan = PassPlan(corpus, block_size, self.hparams["max_tokens"], self.hparams["max_document_tokens"])
        say(*corpus.notes)
        if plan.single_tokens:
            say(f"Skipped {plan.single_tokens:,} documents of {source} with one token, and so nothing to predict.")
        if not len(plan.windows):
            raise UserError(f"{source} has no document of two tokens or more. Give it more text.")
        return plan

    def _held_out(self, documents: np.ndarray | None) -> np.ndarray | None:
        """Return the documents of `train` that are held out for validation."""
        if not self.holds_out_share:
            return None
        if documents is None:
            table = TokenTable([self.stores["train"]])
            documents = np.unique(table.take(table.rows_of(0), "document")["document"])
        fold, size = self.hparams["fold"], max(1.0, self.val_share * len(documents))
        if round(size) >= len(documents):
            raise UserError(
                f"train has {len(documents)} document(s): too few documents to split with val_share={self.val_share}, "
                "since a document is never on both sides. Give more documents, a higher max_tokens, or a val source."
            )
        if round(size * (fold + 1)) > len(documents):
            raise UserError(
                f"fold={fold}: with val_share={self.val_share}, expected below {int(len(documents) / size)}."
            )
        return numpy_rng(self.seed, "hold out").permutation(documents)[round(size * fold) : round(size * (fold + 1))]

    def _split(self, held_out: np.ndarray | None) -> dict[str, TokenRows]:
        table = TokenTable([self.stores["train"]])
        everything = trained = table.rows_of(0)
        splits = {}
        if held_out is not None:
            validates = np.isin(table.take(everything, "document")["document"], held_out)
            trained = np.flatnonzero(~validates)
            if "val" not in self.sources:
                splits["val"] = self._held_out_rows(table, {"val": np.flatnonzero(validates)}, table, trained)
        for split in ("val", "test"):
            if names := [name for name in self.sources if name.startswith(split)]:
                own = TokenTable([self.stores[name] for name in names])
                sets = {name: own.rows_of(index) for index, name in enumerate(names)}
                splits[split] = self._held_out_rows(own, sets, table, everything)
        training = TokenRows(table, trained, sets={"train": np.arange(len(trained))})
        return {"train": training, **{split: rows for split, rows in splits.items() if len(rows)}}

    def _held_out_rows(
        self, table: TokenTable, sets: dict[str, np.ndarray], train: TokenTable, trained: np.ndarray
    ) -> TokenRows:
        kept = {
            name: rows[self.leave_out(name, overlapping_tokens(table, rows, train, trained), "tokens")]
            for name, rows in sets.items()
        }
        served = np.concatenate(list(kept.values()))
        places = {name: np.searchsorted(served, rows) for name, rows in kept.items() if len(rows)}
        return TokenRows(table, served, sets=places)

    # The selection.

    def select(self, target: Target, columns: tuple[str, ...], unlabelled: bool = True) -> Target:
        """Label the tokens, serve these `columns` of the selected ones, and return the target with its bins' edges.

        With `unlabelled`, evaluation also sees tokens outside the selection, as the sets `<name>/all`.
        """
        for store in self.stores.values():
            store.require_columns(columns)
        training = self.tokens["train"]
        target = target.fitted(training.take(np.arange(len(training)), *TARGET_COLUMNS))
        if isinstance(self.stores["train"], MadeUpStore):  # Its rows are labelled, and no selection would keep any.
            return target
        notes = []
        for split, tokens in self.tokens.items():
            limit = self.row_limit(split)
            labels, sets = np.empty(len(tokens), np.float32), {}
            for name, places in tokens.sets.items():
                selected = self.selection.select(tokens.take(places, *SELECTION_COLUMNS), target, name, limit)
                notes.append(f"{name}: {' → '.join(selected.stages)}")
                labels[places], sets[name] = selected.labels, places[selected.chosen]
                if split != "train" and self.selection.balance != "none":
                    sets[f"{name}_natural"] = places[selected.natural]
                if split != "train" and unlabelled:
                    sets[f"{name}/all"] = np.sort(numpy_rng(self.seed, "all", name).permutation(places)[:limit])
            served = np.unique(np.concatenate(list(sets.values())))
            extras = {"label": labels[served]}
            if split == "train":
                extras["shuffled_place"] = numpy_rng(self.seed, "shuffled labels").permutation(len(served))
            sets = {name: np.searchsorted(served, places) for name, places in sets.items()}
            self.rows[split] = TokenRows(tokens.table, tokens.rows[served], columns, extras, sets)
        if notes != self._said:
            say(*notes)
        self._said = notes
        return target


def _resolve(source: str, name: str) -> Source:
    if stores.is_store(inner := f"{source}/train"):
        raise UserError(f"{name}={source!r} is a folder of stores. Name one of them, such as {inner}.")
    if not stores.is_store(source):
        return resolve_source(source, name)
    return Source(name, source, digest(Store(Path(source)).manifest["identity"]))
