"""No workflow mixes devices, or waits for its device in an ordinary step."""

from functools import partial

import pytest
import torch

from lightning_lm import testing
from lightning_lm.callbacks import EMA
from lightning_lm.workflows.memorization.module import MemorizationModule
from tests import running
from tests.contracts.discovery import TRAINED, instance, tiny_config

HAVE_TO_WAIT = {"editing"}  # The manual says why.


@pytest.mark.parametrize(
    "recipe", [*TRAINED, "instruction_tuning/flan_t5", "masked_diffusion/d3pm", "masked_diffusion/chat"]
)
def test_a_workflow_keeps_to_its_device_and_does_not_wait(recipe, tiny):
    config = tiny_config(recipe, tiny, dropout=0.1)
    make_module, make_data = partial(instance, config["model"]), partial(instance, config["data"])
    running.import_for_children()
    if recipe == "distance_head":  # Its store is made with safetensors, which knows only real devices.
        running.trainer(max_steps=1, limit_val_batches=0).fit(make_module(), make_data())
    testing.check_device(make_module, make_data, lambda: [EMA()])
    module, data = make_module(), make_data()
    running.trainer(max_steps=0, limit_val_batches=0).fit(module, data)  # A module may give its reason as it is built.
    assert bool(module.WAITS_BECAUSE) == (recipe in HAVE_TO_WAIT)


def check_with(fault, tiny, **attributes):
    def summed_loss(self, batch):
        fault(self, batch["input_ids"])
        return MemorizationModule.summed_loss(self, batch)

    config = tiny_config("memorization", tiny)
    faulty = type("Faulty", (MemorizationModule,), {"summed_loss": summed_loss, **attributes})
    running.import_for_children()
    testing.check_device(partial(faulty, **config["model"]["init_args"]), partial(instance, config["data"]))


@pytest.mark.parametrize(
    "fault",
    [
        lambda module, tokens: tokens + torch.arange(tokens.shape[1]),
        lambda module, tokens: module.model.get_input_embeddings()(torch.tensor([1, 2])),
        lambda module, tokens: torch.zeros(()).add_(tokens.sum()),
        lambda module, tokens: torch.ones(1000)[tokens],
    ],
    ids=["a sum", "ids in an embedding", "a total on the CPU", "a table on the CPU"],
)
def test_mixed_devices_are_found_even_in_a_module_that_may_wait(fault, tiny):
    with pytest.raises(AssertionError, match=r"mixes a tensor on the CPU .* at .*test_devices.py"):
        check_with(fault, tiny, WAITS_BECAUSE="It is a test.")


def test_each_wait_is_named_with_its_line(tiny):
    def waits(module, tokens):
        tokens.sum().item()
        bool(tokens.any())
        tokens.tolist()
        tokens.cpu()
        tokens[tokens > 3]
        tokens.nonzero()
        tokens[[0, 0]]
        torch.tensor([1, 2], device=tokens.device)
        torch.ones(2).to(tokens.device)
        # These do not wait.
        torch.ones(2).to(tokens.device, non_blocking=True)
        tokens * torch.tensor(2)
        torch.tensor([], device=tokens.device)
        tokens.clone()[tokens > 3] = 0
        torch.ones(2).sum().item()

    with pytest.raises(AssertionError, match="waits for the device") as raised:
        check_with(waits, tiny)
    found = [int(line.split("test_devices.py:")[1].split()[0]) for line in str(raised.value).splitlines()[1:-1]]
    assert sorted(set(found)) == [waits.__code__.co_firstlineno + line for line in range(1, 10)]


def test_labels_that_change_after_their_positions_were_taken_are_refused(tiny):
    config = tiny_config("memorization", tiny)
    module = instance(config["model"])
    module.on_after_batch_transfer = lambda batch, _: {**batch, "labels": batch["labels"].clamp(max=5)}
    with pytest.raises(RuntimeError, match="labels changed after on_before_batch_transfer"):
        running.trainer(max_steps=1).fit(module, instance(config["data"]))
