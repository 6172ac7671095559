"""Our scorer as a model of lm-evaluation-harness, for its own `simple_evaluate`."""

from collections.abc import Sequence
from typing import Any

from lm_eval.api.model import LM

from lightning_lm.console import say
from lightning_lm.evaluation.scorer import Scorer
from lightning_lm.evaluation.tasks.harness_tasks import as_request
from lightning_lm.evaluation.tasks.requests import ChatTemplate, EncodedRequests


class HarnessModel(LM):
    """To the harness it is one rank. With several, all call together, and the scorer divides the work."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return self._answers(requests)

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        return self._answers(requests)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        return [completion.text for completion in self._answers(requests)]

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return ChatTemplate(self.scorer.tokenizer)(chat_history, add_generation_prompt)

    @property
    def tokenizer_name(self) -> str:
        return self.scorer.tokenizer.name_or_path.replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.scorer.tokenizer.get_chat_template() if chat_template else None

    def _answers(self, instances: Sequence[Any]) -> list[Any]:
        name = ", ".join(dict.fromkeys(instance.task_name or "The harness" for instance in instances))
        encoded = EncodedRequests([as_request(instance, name) for instance in instances], self.scorer, name)
        say(*encoded.notes)
        return encoded.answers(self.scorer)
