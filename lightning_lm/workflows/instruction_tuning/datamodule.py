"""Conversations in any of the common layouts, in the model's chat format, with the assistant's part marked."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lm.capabilities import LearnsConversations
from lightning_lm.console import say
from lightning_lm.data import tokenizers
from lightning_lm.data.cache import digest
from lightning_lm.data.choosing import held_out
from lightning_lm.data.conversations import earlier_runs
from lightning_lm.data.conversations.batches import ExampleRows, plain_tokens
from lightning_lm.data.conversations.chat_format import ChatFormat
from lightning_lm.data.conversations.examples import Encoder, ModelNeeds
from lightning_lm.data.conversations.layouts import Conversation, read_conversations
from lightning_lm.data.conversations.left_out import Tally, UnfitRowError
from lightning_lm.data.conversations.messages import is_learned, split_last_answer
from lightning_lm.data.datamodule import BaseDataModule, ListedRows, announce
from lightning_lm.data.disk_list import DiskList
from lightning_lm.data.sampler import BatchPlan, Rows
from lightning_lm.data.widest import MadeUpSequences, batch_of, described_rows
from lightning_lm.errors import UserError, require_at_least, require_choice
from lightning_lm.randomness import numpy_rng
from lightning_lm.settings import TRAINING_ROWS

_LONGEST_DEFAULT = 1024


class InstructionDataModule(BaseDataModule):
    """The data module of conversations, in the model's chat format, with the assistant's part marked.

    It reads `messages` lists, ShareGPT, Alpaca, Dolly and prompt/completion rows.

    Args:
        train: A file, folder, glob, `hf:NAME[@REVISION][:CONFIG][:SPLIT]` or `builtin:NAME`.
        block_size: The most tokens of an example. By default the model's context, up to 1,024.
        pack: Lay a random batch's examples end to end, each blind to the others. By default wherever the model and
            the method allow it.
        length_group_size: Without `pack`, so many examples of about one length follow each other. Make it at least
            a step's worth.
    """

    LEAVES_SPLIT = BaseDataModule.LEAVES_SPLIT | {"pack", "length_group_size", "max_rows"}
    DIVIDES_TRAIN = BaseDataModule.DIVIDES_TRAIN | {"block_size", "chat template (content hash)"}

    def __init__(
        self,
        train: str | Path = "builtin:python-docstrings",
        *,
        block_size: int | None = None,
        pack: bool | None = None,
        length_group_size: int = 32,
        **kwargs: Any,
    ) -> None:
        super().__init__(train=train, **kwargs)
        require_choice("pack", pack, (True, False, None))
        require_at_least(2, block_size=block_size)
        require_at_least(1, length_group_size=length_group_size)
        self._prepared_for: Any = None
        self.packs = False
        self._test_hashes = np.empty(0, np.int64)  # For each example of the test source, its conversation's.

    @property
    def block_size(self) -> int:
        """The most tokens of an example, once the data is set up."""
        return self._encoder.block_size

    def chat_format(self) -> ChatFormat:
        return self._encoder.chat

    def setup(self, stage: str | None = None) -> None:
        self._follow_module()
        if stage == "predict":
            self.rows["predict"] = ListedRows("conversations", DiskList(self._to_predict(), Conversation._make))
            return
        super().setup(stage)

    def widest_batch(self) -> tuple[dict[str, Any], str]:
        """Return a made-up batch of examples of `block_size` tokens, all of them learned, for `estimate`."""
        self._follow_module()
        self._choose_packing()
        width, encoder_decoder = self._encoder.block_size, self._needs.encoder_decoder
        source = np.ones(width if encoder_decoder else 1, np.int64)
        learned = ~np.ones(width if encoder_decoder else width - 1, np.int64)
        # Each begins with another token, so that they share nothing.
        examples: Any = MadeUpSequences([np.r_[number, source[1:], learned] for number in range(self.batch_size)])
        rows = ExampleRows(examples, np.arange(self.batch_size), encoder_decoder, self.packs, self._needs.room)
        # A GPU's batch is padded to one of a few shapes, and so is never the smaller.
        batch = batch_of(self, rows) | rows.rounded_batch(np.arange(self.batch_size))
        batch["needs_mask"] = self.packs and self.batch_size > 1
        return batch, described_rows(self, width)

    def _follow_module(self) -> None:
        """Take the tokenizer and the encoding that the Trainer's module needs."""
        module: Any = self.trainer and self.trainer.lightning_module
        if isinstance(module, LearnsConversations):
            tokenizer: Any = module.required_tokenizer()
            needs = module.conversation_needs()
            if needs.is_pretrained and self.hparams["tokenizer"] is not None:
                raise UserError("tokenizer cannot be chosen here: it is the pretrained model's. Leave it out.")
            if tokenizer is None and self.hparams["tokenizer"] is None:
                raise UserError("The model is new, and so has no tokenizer. Set the data's to a Hugging Face one.")
            tokenizer = tokenizer or tokenizers.load_tokenizer(self.hparams["tokenizer"])
        elif self.hparams["tokenizer"] is not None:
            tokenizer, needs = tokenizers.load_tokenizer(self.hparams["tokenizer"]), ModelNeeds()
        elif self.rows:
            return
        else:
            raise UserError("InstructionDataModule needs an InstructionTuningModule in the Trainer, or a tokenizer.")
        if self._prepared_for != (tokenizer, needs):
            self.tokenizer, self._needs, self.rows, self._prepared_for = tokenizer, needs, {}, (tokenizer, needs)
            chat = ChatFormat(tokenizer, date=needs.date)
            self._encoder = Encoder(chat, self._block_size(needs), needs.encoder_decoder)

    def _to_predict(self) -> Iterator[Conversation]:
        """Yield each conversation of which the template can write all that comes before the last answer."""
        source, tally = self.source_to_predict(), Tally()
        for conversation in read_conversations(source, Counter(), answered=False, tally=tally):
            try:
                asked, _ = split_last_answer(conversation.messages)
                self._encoder.chat.write(asked, conversation.tools, opens_answer=True)
            except UnfitRowError as error:
                tally.leave_out(conversation.place, error)
            else:
                yield conversation
        tally.require_few_left_out()
        say(*tally.notes(source))

    def _block_size(self, needs: ModelNeeds) -> int:
        wanted, room = self.hparams["block_size"], needs.room
        if wanted and room and wanted > room:
            raise UserError(f"block_size={wanted} is beyond what the model can read: expected at most {room}.")
        return wanted or min(room or _LONGEST_DEFAULT, _LONGEST_DEFAULT)

    def _choose_packing(self) -> None:
        pack, needs = self.hparams["pack"], self._needs
        if pack and not needs.can_pack:
            raise UserError(
                "pack=True does not fit an encoder-decoder, a sliding window, ALiBi, layers with a state, or "
                "prompt or prefix tuning. Set pack=False."
            )
        self.packs = needs.can_pack if pack is None else pack

    def prepare(self) -> dict[str, Rows]:
        self._choose_packing()
        needs = self._needs
        examples = {
            split: self._encoder.examples(source) for split, source in self.sources.items() if split != "predict"
        }
        if "test" in examples:
            self._test_hashes = examples["test"].conversation
        say(*(note for own in examples.values() for note in own.notes))
        members = {split: np.arange(len(own.store)) for split, own in examples.items()}
        trained = dict.fromkeys(examples, members["train"])  # Another source is compared with all of train.
        if self.holds_out_share:
            distinct, numbers = np.unique(examples["train"].conversation, return_inverse=True)
            validates = held_out(len(distinct), self.val_share, self.seed, "different conversation")[numbers]
            members["train"] = np.flatnonzero(~validates)
            if "val" not in examples:
                examples["val"], members["val"] = examples["train"], np.flatnonzero(validates)
                trained["val"] = members["train"]
        rows = {}
        for split, own in examples.items():
            order = numpy_rng(self.seed, "sample", split).permutation(members[split])
            if split != "train":
                order = order[self.leave_out(split, own.overlaps(order, examples["train"], trained[split]), "examples")]
            if not len(order):
                continue
            order = np.sort(order[: self.row_limit(split)])
            if split != "train":  # Their order changes no number, so they go by length.
                order = order[np.argsort(-own.store.lengths[order], kind="stable")]
            rows[split] = ExampleRows(own.store, order, needs.encoder_decoder, self.packs, needs.room)
        announce(rows, "examples")
        self._note_unused_tokens(rows["train"])
        say("One example, with what is learned in ⟦ ⟧:", self._shown(rows["train"]))
        return dict(rows)

    def test_conversations(self, batches: int, most: int) -> tuple[list[Conversation], int]:
        """Return a sample of up to `most` conversations whose last answers the test's first `batches` hold.

        Also return how many there are. The sample is the same for every seed.
        """
        rows: Any = self.rows["test"]
        plan = self._plan("test")
        measured = set(rows.order[: batches * plan.batch_size * plan.world_size].tolist())
        numbers = [conversation.number for place, conversation in self._with_last_examples() if place in measured]
        chosen = set(numpy_rng("answered conversations").permutation(numbers)[:most].tolist())
        return [one for _, one in self._with_last_examples() if one.number in chosen], len(numbers)

    def _with_last_examples(self) -> Iterator[tuple[int, Conversation]]:
        """Yield each test conversation that gave examples, after the place of its last one."""
        hashes, place = self._test_hashes, 0
        for conversation in read_conversations(self.sources["test"], Counter(), tally=Tally()):
            if place < len(hashes) and hashes[place] == int(digest(conversation.messages)[:15], 16):
                place += sum(map(is_learned, conversation.messages)) if self._needs.encoder_decoder else 1
                yield place - 1, conversation
        if place != len(hashes):
            raise UserError(f"{self.sources['test']} has changed since it was read. Run the test again.")

    def _note_unused_tokens(self, rows: ExampleRows) -> None:
        for name in self._needs.added_tokens:
            token = self.tokenizer.convert_tokens_to_ids(name)
            if not any(token in plain_tokens(rows.store[index]) for index in rows.order):
                say(f"No training example has {name!r} of added_tokens, so the model cannot learn it.")

    def _shown(self, rows: ExampleRows) -> str:
        from lightning_lm.report.wording import printable

        sequence = rows.store[rows.order[rows.lengths[:20].argmin()]]
        pieces = zip(tokenizers.token_texts(self.tokenizer, plain_tokens(sequence)), sequence < 0, strict=True)
        runs = [(learned, "".join(text for text, _ in run)) for learned, run in groupby(pieces, lambda piece: piece[1])]
        return printable("".join(f"⟦{text}⟧" if learned else text for learned, text in runs))

    def fingerprint(self) -> dict[str, Any]:
        fingerprint = super().fingerprint() | {"chat template (content hash)": digest(self._encoder.chat.template)}
        if isinstance(rows := self.rows.get("train"), ExampleRows):
            fingerprint[TRAINING_ROWS] = rows.content_hash
        return fingerprint

    def change_since_first_release(self, resuming: bool) -> str | None:
        """Return why a run of 0.1.0 on this data cannot go on, or be measured on its held-out share, if it cannot."""
        if not resuming and not self.draws_from_train("val"):
            return None
        source, chat = self.sources["train"], self._encoder.chat
        change = earlier_runs.other_rows_since_first_release(source, chat, self._needs.encoder_decoder)
        if change is None and resuming:
            return earlier_runs.other_tokens_since_first_release(source, chat)
        return change

    def _plan(self, split: str) -> BatchPlan:
        plan, rows = super()._plan(split), self.rows[split]
        if split == "train" and isinstance(rows, ExampleRows) and not self.packs:
            return replace(plan, lengths=rows.lengths, group_size=self.hparams["length_group_size"])
        return plan
