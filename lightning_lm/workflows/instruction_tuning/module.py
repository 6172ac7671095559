"""A pretrained causal or encoder-decoder model, tuned on what the assistant says."""

from __future__ import annotations

import datetime
import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_lm.console import say
from lightning_lm.data import tokenizers
from lightning_lm.data.cache import digest
from lightning_lm.data.conversations.batches import ExampleBatch
from lightning_lm.data.conversations.chat_format import ChatFormat, marker_template
from lightning_lm.data.conversations.examples import ModelNeeds
from lightning_lm.data.conversations.layouts import Conversation, checked
from lightning_lm.data.conversations.messages import Message, split_last_answer
from lightning_lm.data.conversations.template import add_tokens, load_template
from lightning_lm.data.conversations.tools import function_of
from lightning_lm.data.conversations.written_calls import CallReader
from lightning_lm.errors import UserError, require_at_least, require_choice, require_share
from lightning_lm.lightning_internals import attached_trainer
from lightning_lm.metrics.ratio import Ratio
from lightning_lm.models.answering import answer_tokens, seeded_choice
from lightning_lm.models.causality import require_causal
from lightning_lm.models.decoding import Sampling, as_prompts
from lightning_lm.models.flops import unpadded_flops
from lightning_lm.models.learned_tokens import learned_tokens, next_tokens, with_learned_tokens
from lightning_lm.models.loading import DType, Quantization, grow_vocabulary, prompt_limit
from lightning_lm.models.modes import evaluating
from lightning_lm.models.sharding import require_unsharded
from lightning_lm.models.split_model import (
    SplitModel,
    attention_window,
    causal_inputs,
    require_isolation,
    seq2seq_inputs,
)
from lightning_lm.models.towers import outside_towers
from lightning_lm.models.tuning import exports
from lightning_lm.models.tuning.methods import WITHOUT_TOKEN_ROWS, Method, MethodName
from lightning_lm.models.unpadded import reads_unpadded, unpadded
from lightning_lm.ranks import stopping_point
from lightning_lm.runs.checkpoints.files import read_outline
from lightning_lm.runs.checkpoints.record import CheckpointRecord
from lightning_lm.runs.lookup import find_checkpoint
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.settings import TRAIN_HASH, TRAINING_ROWS, plain
from lightning_lm.torch_internals import works_as_cpu
from lightning_lm.training.divergence import require_finite_results
from lightning_lm.training.metrics_log import log_table
from lightning_lm.training.module import BaseModule
from lightning_lm.training.progress import validates_during_fit
from lightning_lm.training.strategy import FSDP2Strategy, require_shardable
from lightning_lm.workflows.instruction_tuning import judging, report
from lightning_lm.workflows.instruction_tuning.datamodule import InstructionDataModule
from lightning_lm.workflows.instruction_tuning.turn_ends import ends_to_train

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ChatFormatName = Literal["auto", "markers"]


class InstructionTuningModule(BaseModule):
    """A module that tunes a pretrained causal or encoder-decoder model on what the assistant says.

    The loss is per token of the assistant's text, with the token that ends each of its turns.

    Args:
        pretrained: A Hugging Face name or folder.
        method: What is trained. "none" is the model off the shelf, for `validate` and `test`.
        target_modules: The ends of layers' names, where * stands for anything. By default LoRA and UniPELT take the
            query and value matrices, IA³ what peft chooses, and layer tuning the last block.
        rank: LoRA's rank, also in UniPELT.
        alpha: LoRA's term is scaled by alpha / rank.
        lora_dropout: The dropout rate on LoRA's input.
        virtual_tokens: The length of a prompt or prefix.
        prefix_bottleneck: In prefix tuning, make the prefix with an MLP of this width.
        adapter_size: An adapter's inner width. By default the model's, over `reduction_factor`.
        reduction_factor: The model's width over an adapter's, unless `adapter_size` is set.
        adapter_scale: The factor on a parallel adapter.
        kronecker_dimension: Compacter's number of Kronecker products.
        kronecker_rank: The rank of each of Compacter's Kronecker products.
        chat_format: "auto" is the tokenizer's chat template if it has one, and otherwise the role "markers".
        added_tokens: New tokens, for the chat template or for the texts, whose embeddings are trained.
        revision: The branch, tag or commit of `pretrained`.
        dtype: The type of the pretrained weights.
        quantization: Load the frozen weights in "8bit" or "4bit".
        dropout: Every dropout rate of the pretrained model. By default as its config says.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        predict_length: The most tokens of an answer in `test` and `predict`, and by default in `generate`.
        learning_rate: The peak learning rate.
        chat_template: A Jinja file, or another model's name or folder, whose template replaces the tokenizer's.
        chat_date: The day, as YYYY-MM-DD, for a template that writes today's date. By default the run's first.
        max_test_answers: The most conversations that `test` answers and judges. With 0 it measures only the loss.
    """

    RESUMABLE = BaseModule.RESUMABLE | {"revision", "activation_checkpointing", "predict_length", "max_test_answers"}
    HOLDS_TEXT = frozenset({"added_tokens"})
    report_sections = report.SECTIONS
    model: Any

    def __init__(
        self,
        pretrained: str | Path = "HuggingFaceTB/SmolLM2-135M-Instruct",
        method: MethodName = "lora",
        target_modules: list[str] | None = None,
        rank: int = 8,
        alpha: float = 16,
        lora_dropout: float = 0.0,
        virtual_tokens: int = 20,
        prefix_bottleneck: int | None = None,
        adapter_size: int | None = None,
        reduction_factor: float = 16,
        adapter_scale: float = 4.0,
        kronecker_dimension: int = 4,
        kronecker_rank: int = 1,
        chat_format: ChatFormatName = "auto",
        added_tokens: list[str] | None = None,
        revision: str | None = None,
        dtype: DType = "float32",
        quantization: Quantization | None = None,
        dropout: float | None = None,
        activation_checkpointing: bool = False,
        predict_length: int = 256,
        learning_rate: float = 3e-4,
        chat_template: str | Path | None = None,
        chat_date: str | None = None,
        max_test_answers: int = 200,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        require_choice("chat_format", chat_format, get_args(ChatFormatName))
        require_share(dropout=dropout)
        require_at_least(1, predict_length=predict_length)
        require_at_least(0, max_test_answers=max_test_answers)
        self.method = Method(**{field.name: self.hparams[field.name] for field in fields(Method)})
        self.base = Pretrained(str(pretrained), revision, dtype, quantization, self.trust_remote_code)
        if quantization and method in ("full", "layer_tuning"):
            raise UserError(f"quantization is for a frozen base, and method={method!r} trains it. Set it to null.")
        if added_tokens and method in WITHOUT_TOKEN_ROWS:
            raise UserError(f"method={method!r} cannot train the embeddings of added_tokens. Use LoRA or an adapter.")
        if chat_template is not None and chat_format == "markers":
            raise UserError(f"chat_template={str(chat_template)!r} contradicts chat_format='markers'. Leave one out.")
        try:
            self.date = datetime.date.fromisoformat(chat_date) if chat_date else datetime.date.today()
        except ValueError as error:
            raise UserError(f"chat_date={chat_date!r}: expected a day such as '2025-01-31'.") from error
        # The tokens that end a turn and whose rows need training. Stored weights come with their own.
        self._ends_to_train: list[int] | None = None
        self._losses_before: dict[str, float] = {}  # By a hash of the rows that each was measured on.
        self._reads_unpadded: bool | None = None
        self.split: SplitModel

    @classmethod
    def run_name(cls, arguments: Mapping[str, Any], rows_per_step: int) -> str:
        """Return what the command line adds to a run's default name."""
        method = Method(**{field.name: arguments[field.name] for field in fields(Method)})
        return re.sub(r"[^\w.+-]+", "_", f"{method.label}-lr{arguments['learning_rate']:g}-batch{rows_per_step}")

    # Building.

    def adopt(self, checkpoint: dict[str, Any]) -> None:
        self.base = self.base.as_in_checkpoint(checkpoint)
        super().adopt(checkpoint)
        record = CheckpointRecord.read(checkpoint)
        self._take_date(record)
        self._ends_to_train = record.architecture.get("ends_to_train", [])

    def _take_date(self, record: CheckpointRecord) -> None:
        if self.hparams["chat_date"] is None and (saved := record.architecture.get("chat_date")):
            self.date = datetime.date.fromisoformat(saved)

    def pretrained_tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = self.base.tokenizer()
        if self.hparams["chat_template"] is not None:
            tokenizer.chat_template = load_template(self.hparams["chat_template"], self.trust_remote_code)
        elif self.hparams["chat_format"] == "markers" or not tokenizer.chat_template:
            tokenizer.chat_template = marker_template(tokenizer)
        if added := self.hparams["added_tokens"]:
            add_tokens(tokenizer, added)
        return tokenizer

    def required_tokenizer(self) -> PreTrainedTokenizerBase | None:
        is_inherited = not hasattr(self, "tokenizer") and self.hparams["init_from"] is not None
        tokenizer = super().required_tokenizer()
        if is_inherited and self.hparams["chat_template"] is not None:
            self.tokenizer.chat_template = load_template(self.hparams["chat_template"], self.trust_remote_code)
        return tokenizer

    def conversation_needs(self) -> ModelNeeds:
        return replace(self._shape_needs(), date=self.date, added_tokens=tuple(self.hparams["added_tokens"] or ()))

    def _shape_needs(self) -> ModelNeeds:
        config, added = self.base.config.get_text_config(), self.method.added_positions
        if self.base.kind == "seq2seq" and not hasattr(config, "max_position_embeddings"):
            return ModelNeeds(encoder_decoder=True, can_pack=False)
        context = getattr(config, "max_position_embeddings", None)
        # Packed rows are told apart by position ids and a mask, which a model with ALiBi or a state does not take.
        is_plain = context is not None and not attention_window(config) and not getattr(config, "alibi", False)
        is_plain = is_plain and set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}
        can_pack = self.base.kind == "causal" and not added and is_plain
        return ModelNeeds(self.base.kind == "seq2seq", can_pack, context and context - added)

    def build_model(self, saved: CheckpointRecord | None) -> nn.Module:
        self._require_strategy_fits()
        model = self.base.load(dropout=self.hparams["dropout"])
        self.revisions[self.hparams["pretrained"]] = self.base.commit
        if self.base.kind == "causal":
            require_causal(model)
        if getattr(self.data, "packs", False):
            require_isolation(model, "Set the data's pack=False")
        grow_vocabulary(model, len(self.tokenizer))
        self.chat = ChatFormat(self.tokenizer, date=self.date)
        added: Any = self.tokenizer.convert_tokens_to_ids(self.hparams["added_tokens"] or [])
        if self._ends_to_train is None:
            self._ends_to_train = self._choose_ends(model, added)
        own_stops = model.generation_config.eos_token_id
        if not isinstance(own_stops, list):
            own_stops = [] if own_stops is None else [own_stops]
        model.generation_config.eos_token_id = list(dict.fromkeys([*self.chat.stop_tokens, *own_stops]))
        if self.hparams["activation_checkpointing"]:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        model = self.method.apply(model, added + self._ends_to_train)
        self.WAITS_BECAUSE = self.WAITS_BECAUSE or self.method.reason_to_wait(added + self._ends_to_train)
        self.split = SplitModel(model)
        return model

    def _choose_ends(self, model: Any, added: list[int]) -> list[int]:
        if self.hparams["init_from"] is not None and self.method.method == "lora":  # They are part of LoRA's shape.
            source = CheckpointRecord.read(read_outline(find_checkpoint(self.hparams["init_from"])))
            return source.architecture.get("ends_to_train", [])
        ends = [token for token in self.chat.turn_end_tokens if token not in added]
        return ends_to_train(model, ends, self.method.method)

    def configure_model(self) -> None:
        super().configure_model()
        self._require_same_examples(self.trained_on, resuming=False)  # Of weights from `init_from` or `from_run`.

    def _require_strategy_fits(self) -> None:
        strategy = self.trainer.strategy if attached_trainer(self) else None
        recomputes = self.hparams["activation_checkpointing"] or getattr(strategy, "activation_checkpointing", False)
        if recomputes and self.method.method == "prefix_tuning":
            raise UserError(
                "Prefix tuning passes its prefix as a cache, which recomputing a block drops. Turn "
                "activation_checkpointing off, or choose another method."
            )
        require_shardable(strategy, self.base.quantization)

    def architecture(self) -> dict[str, Any]:
        chat = {"chat_date": self.chat.written_date, "ends_to_train": self._ends_to_train}
        return {"base": self.base.pinned(), "losses_before": self._losses_before, **chat}

    def frozen_pretrained_names(self) -> list[str]:
        trained = {name for name, p in self.named_parameters(remove_duplicate=False) if p.requires_grad}
        return [name for name in self.state_dict() if name not in trained]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record = CheckpointRecord.read(checkpoint)
        if hasattr(self, "model") and attached_trainer(self) is not None:
            self._return_to_setup_of(checkpoint)
            self._require_same_examples(record.data, resuming=self.trainer.state.fn == "fit")
        super().on_load_checkpoint(checkpoint)
        self._losses_before = dict(record.architecture["losses_before"])

    def _return_to_setup_of(self, checkpoint: dict[str, Any]) -> None:
        """A stock Trainer sets up the data and the model before it reads the checkpoint, which is of an earlier day."""
        record, built_ends = CheckpointRecord.read(checkpoint), self._ends_to_train
        self._take_date(record)
        is_of_first_release = "ends_to_train" not in record.architecture
        if is_of_first_release and self._adopted is None and (built_ends or self.hparams["added_tokens"]):
            self.adopt(checkpoint)  # 0.1.0 trained no such rows, and made every added token special.
            if built_ends and not isinstance(self.trainer.strategy, FSDP2Strategy):
                self._build()
        elif self.chat.written_date in (None, self.date.isoformat()):
            return
        self.chat = ChatFormat(self.tokenizer, date=self.date)
        if isinstance(self.data, InstructionDataModule):
            self.data.setup(plain(self.trainer.state.fn))

    def _require_same_examples(self, trained_on: Mapping[str, Any], resuming: bool) -> None:
        """Check a run of 0.1.0. Later ones keep a hash of their examples, as part of the data's fingerprint."""
        if not trained_on or TRAINING_ROWS in trained_on or not isinstance(self.data, InstructionDataModule):
            return
        is_same_text = trained_on[TRAIN_HASH] == self.data.content_hash("train")
        if not is_same_text or self.trainer.state.fn not in ("fit", "validate"):
            return
        if change := self.data.change_since_first_release(resuming):
            raise UserError(
                f"These weights were trained by lightning_lm 0.1.0, which made other examples of their data: {change}. "
                "To measure them, or to start a new run from them with init_from, give a val source of other data."
            )

    def changes_since(self, checkpoint: dict[str, Any], resuming: bool) -> list[str]:
        changed = super().changes_since(checkpoint, resuming)
        was = Method(**{field.name: checkpoint["hyper_parameters"][field.name] for field in fields(Method)})
        if not changed and was.label != self.method.label:
            return [f"the method was {was.label} and is now {self.method.label}"]
        self.base.as_in_checkpoint(checkpoint)
        return changed

    # Losses and metrics.

    def language_model(self) -> Any:
        return self.model

    def forward(self, input_ids: Tensor, **inputs: Any) -> Any:
        return self.model(input_ids=input_ids, **inputs)

    def on_before_batch_transfer(self, batch: ExampleBatch, dataloader_idx: int) -> Mapping[str, Any]:
        return with_learned_tokens(batch, self._targets)

    def _targets(self, batch: ExampleBatch) -> Tensor:
        return batch["labels"] if self.base.kind == "seq2seq" else next_tokens(batch["labels"])

    def summed_loss(self, batch: ExampleBatch) -> tuple[Tensor, Tensor]:
        learned = learned_tokens(batch, self._targets)
        if self.base.kind == "seq2seq":
            return self.split.summed_loss(seq2seq_inputs(self.model, batch), learned)
        if self._drops_padding() and len(learned.positions):
            row = unpadded(batch)
            return self.split.summed_loss(row.inputs, learned._replace(positions=row.places[learned.positions]))
        return self.split.summed_loss(causal_inputs(self.model, batch), learned)

    def training_flops(self, batch: ExampleBatch, tokens: Tensor | int) -> Tensor | int:
        if not self._drops_padding() or not tokens:
            return super().training_flops(batch, tokens)
        row = unpadded(batch)
        return unpadded_flops(self.model, row.inputs["input_ids"].numel(), row.lengths, tokens)

    def _drops_padding(self) -> bool:
        if self.hparams["compile"] or self.hparams["activation_checkpointing"]:
            return False
        if not getattr(self.data, "packs", False) or not works_as_cpu(self.device):
            return False
        if self._reads_unpadded is None:
            self._reads_unpadded = reads_unpadded(self.split)
        return self._reads_unpadded

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._ends_to_train and self.method.method in WITHOUT_TOKEN_ROWS:
            raise UserError(
                f"The model was never trained on {self.tokenizer.decode(self._ends_to_train)}, which ends a turn, and "
                f"method={self.method.method!r} cannot train it, so it could not learn to stop. Use LoRA, or set "
                "chat_format='markers'."
            )
        trained = sum(p.numel() for p in self.parameters() if p.requires_grad)
        total = self.model.num_parameters() + (trained if self.method.added_positions else 0)
        names = [re.sub(r"\.\d+\.", ".*.", name) for name, p in self.model.named_parameters() if p.requires_grad]
        kinds = list(dict.fromkeys(name.removeprefix("base_model.model.") for name in names))
        say(f"{self.method.label} trains {trained:,} of {total:,} parameters ({trained / total:.3%}):")
        say(*(f"  {kind}" for kind in kinds[:8]), *[f"  and {len(kinds) - 8} more kinds"] * (len(kinds) > 8))
        if self.global_step == 0 and isinstance(self.data, InstructionDataModule):
            splits = ["val"] * validates_during_fit(self.trainer) + ["test"] * ("test" in self.data.rows)
            self._losses_before = {self._rows_key(split): self._loss_before(split) for split in splits}

    def untuned(self) -> AbstractContextManager[None]:
        """Before the first step: the model that the run starts from, without a new prompt or prefix."""
        return self.method.switched_off(self.model) if self.hparams["init_from"] is None else nullcontext()

    def _loss_before(self, split: str) -> float:
        loader = self.data.val_dataloader() if split == "val" else self.data.test_dataloader()
        limit = getattr(self.trainer, f"limit_{split}_batches")
        loss = Ratio().to(self.device)
        count = min(limit, len(loader)) if isinstance(limit, int) else int(limit * len(loader))
        batches, is_quiet = itertools.islice(loader, count), bool(self.global_rank)
        for batch in tqdm(batches, f"Loss on {split} before tuning", count, leave=False, delay=2, disable=is_quiet):
            stopping_point()  # Outside `untuned`, so that what a stop saves is the model as it was built.
            with evaluating(self), self.untuned(), self.trainer.precision_plugin.forward_context():
                loss.update(*self.summed_loss(self.trainer.strategy.batch_to_device(batch)))
        return float(loss.take())

    def _rows_key(self, split: str) -> str:
        limit = getattr(self.trainer, f"limit_{split}_batches")
        seen = (
            "all"
            if limit == 1 and isinstance(limit, float)
            else [limit, self.data.eval_batch_size, self.trainer.world_size]
        )
        # Without the hash of the training rows, which runs of 0.1.0 lack.
        settings = {name: value for name, value in self.data.fingerprint().items() if name != TRAINING_ROWS}
        return digest(split, settings, self.data.content_hash(split), seen)

    def evaluation_metrics(self, split: str) -> dict[str, Any]:
        metrics = super().evaluation_metrics(split)
        metrics[f"{split}/perplexity"] = metrics[f"{split}/loss"].exp()
        if isinstance(self.data, InstructionDataModule) and (key := self._rows_key(split)) in self._losses_before:
            metrics[f"{split}/loss_before"] = self._losses_before[key]
        if split == "test" and isinstance(self.data, InstructionDataModule) and self.hparams["max_test_answers"]:
            require_finite_results(self.trainer, metrics)  # Before the long work, which would fail in other words.
            metrics |= self._judged_answers()
        return metrics

    def _judged_answers(self) -> dict[str, float]:
        most, length = self.hparams["max_test_answers"], self.hparams["predict_length"]
        conversations, count = self.data.test_conversations(int(self.trainer.num_test_batches[0]), most)
        if count > most:
            say(f"A sample of {most:,} of the {count:,} test conversations is answered, as max_test_answers says.")
        with self.trainer.precision_plugin.forward_context():
            rows = judging.AnswerJudge(self.model, self.chat, length, self._prompt_room()).rows(conversations)
        log_table(self.trainer, judging.ANSWERS_TABLE, rows, large=True, even_if_empty=True)
        judging.say_outcome(rows, length)
        return judging.answer_metrics(rows)

    def _prompt_room(self) -> int:
        if self.base.kind == "seq2seq":
            return self.conversation_needs().room or 2**31
        return prompt_limit(self.model, self.tokenizer)

    # Output.

    def generate(
        self,
        prompt: str | Sequence[str] | Sequence[Message],
        count: int = 1,
        length: int | None = None,
        sampling: Sampling | None = None,
        seed: int = 0,
        tools: Any = None,
        **settings: Any,
    ) -> list[str]:
        """Return `count` answers to a user's text, to each of several, or to a list of messages.

        An answer goes to the end of its turn, or to `length` tokens. `settings` are fields of `Sampling`.
        """
        require_at_least(1, count=count, length=length)
        require_unsharded(self, "answer")
        sampling = Sampling.changed(sampling, settings)
        given: Any = prompt
        is_conversation = not isinstance(prompt, str) and any(isinstance(turn, Mapping) for turn in prompt)
        prompts = [given] if is_conversation else as_prompts(given)
        return [answer for one in prompts for answer in self._answers(one, count, length, sampling, seed, tools)]

    def _answers(
        self, prompt: str | Sequence[Message], count: int, length: int | None, sampling: Sampling, seed: int, tools: Any
    ) -> list[str]:
        if not prompt or (isinstance(prompt, str) and prompt.isspace()):
            raise UserError("The prompt is empty: expected something to answer, as in --prompt 'What is a tuple?'.")
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        messages, tools = checked(turns, tools)
        tokens = self.chat.prompt(messages, tools=tools)
        limit, length = self._prompt_room(), length or self.hparams["predict_length"]
        if self.base.kind == "seq2seq":
            tokens = [*tokens, self.tokenizer.eos_token_id]
        if len(tokens) > limit:
            raise UserError(f"The prompt has {len(tokens):,} tokens: expected at most {limit:,}. Shorten it.")
        length = min(length, limit - len(tokens) + 1) if self.base.kind == "causal" else length
        choose = seeded_choice(sampling, len(self.tokenizer), seed)
        with evaluating(self.model):
            answers = answer_tokens(self.split, tokens, count, length, self.chat.stop_tokens, choose)
        return [tokenizers.decode(self.tokenizer, answer).strip() for answer in answers]

    def tool_calls(self, answer: str) -> list[dict[str, Any]] | None:
        """Return the `name` and `arguments` of each call in an answer, or None if the template's calls are no JSON."""
        return CallReader(self.chat.writer.template)(answer)

    def predict_step(self, batch: Mapping[str, list[Conversation]], batch_idx: int) -> list[dict[str, Any]]:
        """The greedy answer to each conversation, beside the row's own last answer if it has one."""
        rows = []
        for conversation in batch["conversations"]:
            asked, own = split_last_answer(conversation.messages)
            try:
                answer = self.generate(asked, sampling=Sampling(temperature=0), tools=conversation.tools)[0]
            except UserError as error:
                raise UserError(f"{conversation.place}: {error}") from error
            row = {"row": conversation.number, "prompt": asked[-1]["content"], "answer": answer}
            row["reference"] = own["content"] or None if own else None
            calls = [function_of(call) for call in (own or {}).get("tool_calls", ())]
            if conversation.tools or calls:
                row["tool_calls"] = self.tool_calls(answer)
                row["reference_calls"] = [{key: call[key] for key in ("name", "arguments")} for call in calls]
            rows.append(row)
        return rows

    def export(self, folder: str | Path, merge: bool = False) -> None:
        """Write the tuning, with the tokenizer, to a new or empty folder.

        It has peft's layout where peft has the method, and otherwise holds what was trained. With `merge` it is a
        whole Hugging Face model.
        """
        arguments = {**self.hparams, "init_from": None, "chat_date": self.chat.written_date}
        description = {"arguments": arguments, "base": self.base.pinned(), "ends_to_train": self._ends_to_train}
        with self.exporting(folder) as target:
            exports.write_weights(
                self.model,
                self.method,
                target,
                merge,
                description,
                [name.removeprefix("model.") for name in self.inherited],
            )
            self.tokenizer.save_pretrained(target)

    @staticmethod
    def is_export(folder: str | Path) -> bool:
        return exports.is_export(folder)

    @classmethod
    def from_export(
        cls, folder: str | Path, trust_remote_code: bool = False, pretrained: str | Path | None = None, **changes: Any
    ) -> Self:
        """Return the module of an export that is not a whole model: on the CPU, ready to evaluate.

        `pretrained` is the base model's new folder, if it has moved.
        """
        description = exports.read_description(Path(folder))
        arguments = {**description["arguments"], **changes, "trust_remote_code": trust_remote_code}
        if pretrained is not None:
            arguments["pretrained"] = pretrained
        module = cls.from_arguments(arguments)
        module.base = module.base.as_in(description["base"])
        module.tokenizer = tokenizers.load_tokenizer(folder, trust_remote_code=trust_remote_code)
        module._ends_to_train = description.get("ends_to_train", [])
        module._build()
        weights = {f"model.{name}": value for name, value in exports.read_weights(Path(folder)).items()}
        weights = outside_towers(module, weights)  # 0.1.0 exported a tower's tuning too, which had never changed.
        module.inherited = [name for name in module.frozen_pretrained_names() if name in weights]
        module.load_state_dict(module.state_dict() | weights)
        return module.eval()
