"""Every workflow that writes text is asked for it in the same way."""

import pytest

from lightning_lm import UserError
from lightning_lm.models.decoding import Sampling
from tests import running
from tests.contracts.discovery import instance, tiny_config


@pytest.mark.parametrize("workflow", ["memorization", "masked_diffusion", "instruction_tuning"])
def test_several_prompts_and_sampling_settings(workflow, tiny):
    config = tiny_config(workflow, tiny)
    module = instance(config["model"])
    running.trainer(max_steps=1, limit_val_batches=0).fit(module, instance(config["data"]))
    one_by_one = [module.generate(prompt, 2, 8, Sampling(temperature=0.5, top_k=9)) for prompt in ("a", "The")]
    assert module.generate(["a", "The"], 2, 8, temperature=0.5, top_k=9) == [*one_by_one[0], *one_by_one[1]]
    assert module.generate("The", 2, 8) != one_by_one[1]
    with pytest.raises(UserError, match="Did you mean 'temperature'"):
        module.generate("a", temprature=0.5)
    with pytest.raises(UserError, match="expected"):
        module.generate([1, 2])
