"""The model's own greedy answers to the test conversations, judged against their last turns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_lm.console import say
from lightning_lm.data.conversations.chat_format import ChatFormat
from lightning_lm.data.conversations.layouts import Conversation
from lightning_lm.data.conversations.left_out import UnfitRowError
from lightning_lm.data.conversations.messages import inline_reasoning, reasoning_of
from lightning_lm.data.conversations.tools import function_of
from lightning_lm.data.conversations.written_calls import CallReader
from lightning_lm.evaluation.scorer import LanguageModelScorer
from lightning_lm.evaluation.tasks.file_tasks import judged_text
from lightning_lm.evaluation.tasks.measures import Measure, Part
from lightning_lm.metrics.answers import ANSWER_METRICS
from lightning_lm.models.completion import Completion, Prompt

ANSWERS_TABLE = "test_answers"

Row = dict[str, Any]


@dataclass(frozen=True)
class AnswerJudge:
    """An answer has up to `length` tokens, after a prompt of up to `room`."""

    model: Any
    chat: ChatFormat
    length: int
    room: int

    def rows(self, conversations: Sequence[Conversation]) -> list[Row]:
        """Return a row for each conversation, with its scores or why it is `unjudged`. All ranks call together."""
        read_calls = CallReader(self.chat.writer.template)
        rows, prompts = [], {}
        for index, conversation in enumerate(conversations):
            rows.append({"row": conversation.number, "prompt": conversation.messages[-2]["content"]})
            try:
                self._require_readable(conversation, read_calls)
                prompts[index] = self._prompt(conversation)
            except UnfitRowError as error:
                rows[index]["unjudged"] = error.cause
        written = LanguageModelScorer(self.model, self.chat.tokenizer).complete(list(prompts.values()), "Answering")
        for index, answer in zip(prompts, written, strict=True):
            rows[index] |= _judged(answer, conversations[index], read_calls)
        return rows

    def _prompt(self, conversation: Conversation) -> Prompt:
        tokens, length = self.chat.prompt(conversation.messages[:-1], tools=conversation.tools), self.length
        if self.model.config.is_encoder_decoder:
            tokens = [*tokens, self.chat.tokenizer.eos_token_id]
        else:
            length = min(length, self.room - len(tokens) + 1)
        if len(tokens) > self.room:
            raise UnfitRowError(f"the prompt is beyond the model's {self.room:,} tokens")
        return Prompt(tuple(tokens), length)

    def _require_readable(self, conversation: Conversation, read_calls: CallReader) -> None:
        """Calls and reasoning are judged only where the row's own answer, if the model wrote it, would be right."""
        own = conversation.messages[-1]
        if not (own.get("tool_calls") or reasoning_of(own) or inline_reasoning(own)):
            return
        if self.model.config.is_encoder_decoder:
            tokens = self.chat.text(own["content"])
        else:
            whole, learned = self.chat.encode(conversation.messages, conversation.tools)
            end = len(learned) - learned[::-1].index(True)
            tokens = whole[end - learned[:end][::-1].index(False) : end]
        text = str(self.chat.tokenizer.decode(tokens, skip_special_tokens=True))
        row = _judged(Completion(text, True), conversation, read_calls)
        if own.get("tool_calls") and not row["calls_match"]:
            raise UnfitRowError("the chat template writes tool calls in a form that cannot be read back")
        if not own.get("tool_calls") and not row["exact_match"]:
            raise UnfitRowError("the chat template writes reasoning that cannot be told from the answer")


def _judged(written: Completion, conversation: Conversation, read_calls: CallReader) -> Row:
    own, answer = conversation.messages[-1], _after_reasoning(written.text)
    if not own.get("tool_calls"):
        judged = judged_text(Completion(answer, written.stopped), [_after_reasoning(own["content"])])
        return judged | {"answer": written.text.strip()}
    wanted = [{key: function_of(call)[key] for key in ("name", "arguments")} for call in own["tool_calls"]]
    calls = read_calls(answer)
    scores = {"calls_match": float(calls == wanted), "stopped": float(written.stopped)}
    return {"answer": written.text.strip(), "tool_calls": calls, "reference_calls": wanted, **scores}


def _after_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()  # The opening tag may be part of the prompt.


def answer_metrics(rows: Sequence[Row]) -> dict[str, float]:
    """Return the mean of each score over the rows that have it, with its 95% interval, and the counts of rows."""
    metrics = {"test/questions": float(sum("exact_match" in row for row in rows))}
    for name, column in (("call_questions", "calls_match"), ("unjudged", "unjudged")):
        if count := sum(column in row for row in rows):
            metrics[f"test/{name}"] = float(count)
    for name in (*ANSWER_METRICS, "calls_match", "stopped"):
        if scores := [row[name] for row in rows if name in row]:
            measure = Measure([Part(scores)])
            metrics[f"test/{name}"] = measure.value
            if interval := measure.interval():
                metrics[f"test/{name}_low"], metrics[f"test/{name}_high"] = interval
    return metrics


def say_outcome(rows: Sequence[Row], length: int) -> None:
    for name in ("exact_match", "f1", "rouge_l", "calls_match"):
        if scores := [row[name] for row in rows if name in row]:
            say(f"test/{name} is {sum(scores) / len(scores):.3f}, on {len(scores):,} answers.")
    if stops := [row["stopped"] for row in rows if "stopped" in row]:
        rest = f" The others reached predict_length={length}, or the end of the model's context." * (not all(stops))
        say(f"{sum(stops):,.0f} of {len(stops):,} test answers stopped by themselves.{rest}")
    for cause, count in Counter(row["unjudged"] for row in rows if "unjudged" in row).items():
        say(f"{count:,} of {len(rows):,} test conversations are not judged: {cause}.")
