"""Direct preference optimization (Rafailov et al. 2023) as a workflow outside the package, from public names alone.

A row has a `prompt`, a `chosen` answer and a `rejected` one. The reference is the pretrained model, frozen.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from lightning_lm import (
    BaseDataModule,
    BaseModule,
    ChatFormat,
    CheckpointRecord,
    CollatedRows,
    Pretrained,
    Rows,
    Sampling,
    UserError,
    sample_continuations,
)
from lightning_lm.data.reader import read_rows
from lightning_lm.report import LoadedRun, Section, condition_curves, describe_result, group_conditions, line_plot

COLUMNS = ("prompt", "chosen", "rejected")


class Pair(NamedTuple):
    prompt: str
    chosen: Any  # The conversation's `tokens`, and which of them are `learned`.
    rejected: Any


class PairBatch(TypedDict):
    """The chosen conversations come first, and then the rejected ones in the same order."""

    input_ids: Tensor
    in_answer: Tensor


def collate(pairs: list[Pair]) -> PairBatch:
    # Padding is on the right, where a causal model needs no mask for it.
    conversations = [pair.chosen for pair in pairs] + [pair.rejected for pair in pairs]
    return {
        "input_ids": pad_sequence([torch.tensor(one.tokens) for one in conversations], batch_first=True),
        "in_answer": pad_sequence([torch.tensor(one.learned) for one in conversations], batch_first=True),
    }


class PreferenceDataModule(BaseDataModule):
    """Pairs of answers. No prompt is both trained on and held out.

    Args:
        block_size: The most tokens of a prompt with its answer.
    """

    def __init__(self, block_size: int = 512, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def prepare(self) -> dict[str, Rows]:
        self.tokenizer = self.choose_tokenizer()
        chat = ChatFormat(self.tokenizer)
        pairs = {}
        for split, source in self.sources.items():
            pairs[split] = [self._pair(chat, place, row) for place, row in read_rows(source, ["prompt"], Counter())]
        divided = self.divide(pairs, key=lambda pair: pair.prompt, unit="pairs")
        return {split: CollatedRows(own, collate) for split, own in divided.items()}

    def _pair(self, chat: ChatFormat, place: str, row: dict[str, Any]) -> Pair:
        if not all(isinstance(row.get(name), str) and row[name].strip() for name in COLUMNS):
            raise UserError(f"{place}: expected a text in each of {', '.join(COLUMNS)}. Fix this row, or remove it.")
        question = {"role": "user", "content": row["prompt"].strip()}
        answers = [chat.encode([question, {"role": "assistant", "content": row[name].strip()}]) for name in COLUMNS[1:]]
        if (length := max(len(answer.tokens) for answer in answers)) > self.hparams["block_size"]:
            raise UserError(f"{place} has {length} tokens. Shorten it, or raise block_size.")
        return Pair(question["content"], *answers)


def preference_section(runs: Sequence[LoadedRun]) -> Section | None:
    conditions = group_conditions(runs)
    curves = condition_curves(conditions, "val/reward_accuracy")
    plot = line_plot("reward_accuracy", "Held-out pairs that are ranked right.", curves, "Share", shares=True)
    noun = "the share of held-out pairs whose chosen answer has the higher reward (0.5 by chance)"
    finding = describe_result(conditions, "val/reward_accuracy", noun)
    return Section("Preferences", [plot], finding, results=["val/reward_accuracy"]) if finding else None


class PreferenceModule(BaseModule):
    """An answer's reward is beta × (log p − log p of the reference), and the loss is −log σ(chosen − rejected).

    Args:
        pretrained: A Hugging Face name or folder of a causal model.
        beta: How closely the model is held to the reference.
    """

    report_sections = (preference_section,)

    def __init__(
        self, pretrained: str | Path = "HuggingFaceTB/SmolLM2-135M-Instruct", beta: float = 0.1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.base = Pretrained(str(pretrained), trust_remote_code=self.trust_remote_code)

    def pretrained_tokenizer(self) -> Any:
        return self.base.tokenizer()

    def build_model(self, saved: CheckpointRecord | None) -> nn.Module:
        self.reference = self.load_pretrained(self.base, dropout=0).requires_grad_(False)
        return self.load_pretrained(self.base, dropout=0)

    def frozen_pretrained_names(self) -> list[str]:
        return [name for name in self.state_dict() if name.startswith("reference.")]

    def reported_parameters(self) -> list[nn.Parameter]:
        return list(self.model.parameters())

    def tokens_in_loss(self, batch: PairBatch, count: Tensor) -> Tensor:
        return batch["in_answer"].sum()

    def summed_loss(self, batch: PairBatch) -> tuple[Tensor, Tensor]:
        return self.summed_metrics(batch)["loss"]

    def summed_metrics(self, batch: PairBatch) -> dict[str, tuple[Tensor, Tensor]]:
        log_ratios = answer_log_probabilities(self.model, batch) - answer_log_probabilities(self.reference, batch)
        chosen, rejected = (self.hparams["beta"] * log_ratios).chunk(2)
        margins, pairs = chosen - rejected, torch.full((), len(chosen), device=self.device)
        wins = (margins.sign() + 1) / 2  # A tie counts half, so the untuned model scores 0.5.
        return {"loss": (-F.logsigmoid(margins).sum(), pairs), "reward_accuracy": (wins.sum(), pairs)}

    def generate(
        self, prompt: str, count: int = 1, length: int | None = None, sampling: Sampling | None = None, seed: int = 0
    ) -> list[str]:
        chat = ChatFormat(self.tokenizer)
        tokens = chat.prompt([{"role": "user", "content": prompt}])
        return sample_continuations(
            self.model, self.tokenizer, tokens, count, length or 64, sampling, seed, stops=chat.stop_tokens
        )


def answer_log_probabilities(model: nn.Module, batch: PairBatch) -> Tensor:
    logits = model(input_ids=batch["input_ids"], use_cache=False).logits[:, :-1].float()
    log_p = logits.log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])[..., 0]
    return (log_p * batch["in_answer"][:, 1:]).sum(1)
