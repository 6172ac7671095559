"""What every callback promises: a module that has never heard of it trains as it would have without it."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_lm.models.loading import model_from_config
from lightning_lm.models.shapes import gpt_config
from lightning_lm.models.sharding import local, reshard
from lightning_lm.testing.running import STRATEGIES, StrategyName, run_as, strategy_options, trainer
from lightning_lm.training.strategy import FSDP2Strategy

_VOCABULARY = 100  # Without a tokenizer.


class _PlainModule(L.LightningModule):
    """A tiny GPT-2. Its dropout and its shuffled batches notice any use of the random state."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        config = gpt_config(2, 16, 2, 128, None, True, 0.1)
        config.update({"vocab_size": len(tokenizer or range(_VOCABULARY)), "bos_token_id": 0, "eos_token_id": 0})
        self.model = model_from_config(config).train()

    def configure_model(self) -> None:
        if isinstance(self.trainer.strategy, FSDP2Strategy):
            self.trainer.strategy.shard(self.model)

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        return self.model(input_ids=batch["input_ids"], labels=batch["input_ids"]).loss

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        self.log("val/loss", self.training_step(batch, batch_idx), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def loader(self, seed: int, shuffle: bool) -> DataLoader:
        generator = torch.Generator().manual_seed(seed)
        rows: Any = [{"input_ids": row} for row in torch.randint(1, _VOCABULARY, (7, 40), generator=generator)]
        return DataLoader(rows, batch_size=4, shuffle=shuffle)


def check_callback(
    make_callback: Callable[[], L.Callback], tokenizer: Any = None, strategies: Sequence[StrategyName] = STRATEGIES
) -> None:
    """Check that a callback leaves a plain module's weights, mode and random state bit-identical.

    Args:
        make_callback: Returns a new callback.
        tokenizer: The module's `tokenizer`, of at least 100 tokens, for a callback that needs one.
        strategies: On one process, the module is trained with validation and without. The others use two ranks.
    """

    def compare(strategy: StrategyName, validates: bool, folder: str) -> None:
        found, expected = (
            _trained(callbacks, tokenizer, strategy, validates, folder) for callbacks in ([make_callback()], [])
        )
        message = f"The callback changes the weights or the random state, with strategy={strategy!r}."
        torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=message)

    for strategy in reversed(strategies):  # Ranks are forked before this process has trained.
        for validates in (True, False) if strategy == "single" else (True,):
            with tempfile.TemporaryDirectory() as folder:
                run_as(strategy, partial(compare, strategy, validates, folder))


def _trained(
    callbacks: list[L.Callback], tokenizer: Any, strategy: StrategyName, validates: bool, folder: str
) -> list[Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = _PlainModule(tokenizer)
        fitting = trainer(max_epochs=3, callbacks=callbacks, default_root_dir=folder, **strategy_options(strategy))
        fitting.fit(module, module.loader(0, shuffle=True), module.loader(1, shuffle=False) if validates else None)
        reshard(module)
        if not all(part.training for part in module.modules()):
            raise AssertionError("The callback leaves the model in evaluation mode.")
        return [*map(local, module.parameters()), torch.get_rng_state()]
