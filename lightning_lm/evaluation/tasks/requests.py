"""What tasks ask in text, put into tokens by lm-evaluation-harness's rules and answered by a `Scorer`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lightning_lm.errors import UserError
from lightning_lm.evaluation.scorer import CHAT_DATE, Scorer
from lightning_lm.models.completion import Prompt
from lightning_lm.models.decoding import Sampling
from lightning_lm.models.likelihood import Question
from lightning_lm.randomness import derive_seed

Tokens = tuple[int, ...]

DEFAULT_LENGTH = 256
_TEXTS_AT_ONCE = 1024


class Likelihood(NamedTuple):
    """It is answered by the continuation's log-probability, and whether greedy decoding gives it."""

    context: str
    continuation: str


class Rolling(NamedTuple):
    """It is answered by the text's log-probability, in windows if it is longer than the model's context."""

    text: str


@dataclass(frozen=True)
class Generation:
    """It is answered by a `Completion`. Without a `length`, it has up to 256 tokens, or half of a shorter context."""

    context: str
    length: int | None = None
    until: tuple[str, ...] = ()
    skips_space: bool = False
    sampling: Sampling = Sampling(temperature=0)  # noqa: RUF009


Request = Likelihood | Rolling | Generation


class EncodedRequests:
    """One task's requests in a model's tokens. Making them finds every fault, so that `answers` has none left."""

    def __init__(
        self, requests: Sequence[Request], scorer: Scorer, name: str, seed: int = 0, context: int | None = None
    ) -> None:
        """`context` is the shortest of the models that are compared, which all get the same tokens to answer in."""
        self.name, self._requests, self._scorer = name, requests, scorer
        self._default_length = min(DEFAULT_LENGTH, (context or scorer.max_length) // 2)
        self._counts: Counter[str] = Counter()
        self._tokens_of = _Encoder(scorer.tokenizer, list(self._texts()), keeps_end=scorer.is_encoder_decoder)
        self._pairs: dict[int, list[tuple[Tokens, Tokens]]] = {}  # A rolling request has a pair for each window.
        self._prompts: dict[int, Prompt] = {}
        for index, request in enumerate(requests):
            if isinstance(request, Generation):
                self._prompts[index] = replace(self._prompt(request), seed=derive_seed(seed, name, index))
            else:
                self._pairs[index] = self._windows(request) if isinstance(request, Rolling) else self._pair(request)
        self._limit = scorer.max_length
        del self._tokens_of, self._scorer  # The model may be freed before another is loaded.

    @property
    def cut(self) -> int:
        """How many requests have lost the start of their context."""
        return self._counts["cut"]

    @property
    def notes(self) -> list[str]:
        what = {
            "cut": f"are cut from the left, to fit the model's {self._limit:,} tokens",
            "merged": "have a token that spans the end of the context. They are scored as the harness scores them",
        }
        total = len(self._requests)
        return [f"{self.name}: {n:,} of {total:,} requests {what[kind]}." for kind, n in self._counts.items() if n]

    def answers(self, scorer: Scorer) -> list[Any]:
        """Return the answer to each request. With several ranks, all call together."""
        found: dict[int, Any] = {}
        if self._prompts:
            found |= zip(self._prompts, scorer.complete(list(self._prompts.values()), self.name), strict=True)
        scores = self._scores(scorer) if self._pairs else {}
        for index, pairs in self._pairs.items():
            log_p = sum((scores[pair][0] for pair in pairs), 0.0)
            is_greedy = all(scores[pair][1] for pair in pairs)
            found[index] = log_p if isinstance(self._requests[index], Rolling) else (log_p, is_greedy)
        return [found[index] for index in range(len(self._requests))]

    def _scores(self, scorer: Scorer) -> dict[tuple[Tokens, Tokens], tuple[float, bool]]:
        after: dict[Tokens, dict[Tokens, None]] = defaultdict(dict)
        for pairs in self._pairs.values():
            for context, continuation in pairs:
                after[context][continuation] = None
        questions = [Question(context, tuple(continuations)) for context, continuations in after.items()]
        return {
            (question.context, continuation): (float(log_p), bool(is_greedy))
            for question, scores in zip(questions, scorer.loglikelihoods(questions, self.name), strict=True)
            for continuation, log_p, is_greedy in zip(question.continuations, *scores, strict=True)
        }

    def _texts(self) -> Iterator[tuple[str, bool]]:
        """Yield each text that will be needed, and whether it gets the tokenizer's special tokens."""
        for request in self._requests:
            if isinstance(request, Likelihood):
                yield from self._parts(request)
            else:
                yield request.text if isinstance(request, Rolling) else request.context, True

    def _parts(self, request: Likelihood) -> list[tuple[str, bool]]:
        if not request.context:
            return [(request.continuation, False)]
        # Whitespace belongs to the word that follows it.
        context, whole = request.context.rstrip(), request.context + request.continuation
        return [(context, True), (whole[len(context) :], False) if self._scorer.is_encoder_decoder else (whole, True)]

    def _pair(self, request: Likelihood) -> list[tuple[Tokens, Tokens]]:
        *rest, continuation = (self._tokens_of[part] for part in self._parts(request))
        context = rest[0] if rest else ()
        if not rest and continuation[:1] == self._start():
            continuation = continuation[1:]
        elif rest and not self._scorer.is_encoder_decoder:
            self._counts["merged"] += continuation[: len(context)] != context
            continuation = continuation[len(context) :]
        limit = self._scorer.max_length
        if not 0 < len(continuation) <= limit:
            raise UserError(
                f"{self.name}: the continuation {request.continuation!r:.80} has {len(continuation):,} tokens of its "
                f"own after {request.context[-40:]!r}: expected 1 to {limit:,}. Fix this question, or remove it."
            )
        room = limit if self._scorer.is_encoder_decoder else limit + 1 - len(continuation)
        return [(self._cut(context or self._start(), room), continuation)]

    def _windows(self, request: Rolling) -> list[tuple[Tokens, Tokens]]:
        """Each token is predicted once, and the last window is filled up with earlier context."""
        if self._scorer.is_encoder_decoder:
            raise UserError(
                f"{self.name} needs the likelihood of a whole text, which an encoder-decoder does not give."
            )
        tokens, size = self._start() + self._tokens_of[request.text, True], self._scorer.max_length
        ends = [(start, min(start + size, len(tokens))) for start in range(1, len(tokens), size)]
        return [(tokens[max(0, end - size - 1) : start], tokens[start:end]) for start, end in ends]

    def _prompt(self, request: Generation) -> Prompt:
        limit = self._scorer.max_length
        length = request.length or self._default_length
        room = limit if self._scorer.is_encoder_decoder else limit - length
        if room < 1:
            raise UserError(
                f"{self.name} writes up to {length:,} tokens, which leaves no room for a prompt in the model's "
                f"{limit:,}. Set a shorter answer_length."
            )
        tokens = self._cut(self._tokens_of[request.context, True] or self._start(), room)
        return Prompt(tokens, length, request.until, request.skips_space, request.sampling)

    def _cut(self, context: Tokens, room: int) -> Tokens:
        self._counts["cut"] += len(context) > room
        return context[-room:]

    def _start(self) -> Tokens:
        if (token := _start_token(self._scorer.tokenizer)) is None:
            raise UserError(f"{self.name} needs a start or end token to stand for no context, and the model has none.")
        return (token,)


class _Encoder(dict[tuple[str, bool], Tokens]):
    """Texts encoded in batches. One that begins with the start token gets no second.

    Some tokenizers of causal models append an end token, which the harness would leave between context and answer.
    """

    def __init__(self, tokenizer: Any, texts: Sequence[tuple[str, bool]], keeps_end: bool) -> None:
        whole, bare = (tokenizer(["a"], add_special_tokens=framed)["input_ids"][0] for framed in (True, False))
        appended = 0 if keeps_end else whole[::-1].index(bare[-1])
        start = _start_token(tokenizer)
        opening = None if start is None else tokenizer.decode(start)
        by_kind = defaultdict(list)
        for text, framed in dict.fromkeys(texts):
            by_kind[framed and not (opening and text.startswith(opening))].append((text, framed))
        for framed, keys in by_kind.items():
            for at in range(0, len(keys), _TEXTS_AT_ONCE):
                batch = keys[at : at + _TEXTS_AT_ONCE]
                options = {"add_special_tokens": framed, "return_attention_mask": False, "verbose": False}
                encoded = tokenizer([text for text, _ in batch], **options)["input_ids"]
                for key, tokens in zip(batch, encoded, strict=True):
                    self[key] = tuple(tokens[: len(tokens) - appended * framed])


def _start_token(tokenizer: Any) -> int | None:
    candidates = (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.cls_token_id)
    return next((token for token in candidates if token is not None), None)


class ChatTemplate:
    """A tokenizer's chat template, in the form in which the harness calls it."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise UserError("chat is asked for, but the model's tokenizer has no chat template. Leave chat out.")
        self.tokenizer = tokenizer

    def __call__(self, messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        from jinja2 import TemplateError

        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, strftime_now=CHAT_DATE.strftime, **options
            )
        except TemplateError as error:
            if messages[0]["role"] != "system" or len(messages) < 2:
                raise UserError(f"The chat template refuses this task's messages: {error}. Leave chat out.") from error
        # Some templates have no system turn. The harness then drops the task's description, and we keep it.
        system, first, *rest = messages
        return self([{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest], add_generation_prompt)
