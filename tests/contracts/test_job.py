"""Every workflow refuses a job that does not fit, under a stock Trainer and before it reads its data."""

import os
from unittest import mock

import pytest

from lightning_lm import UserError
from tests import running
from tests.contracts.discovery import WORKFLOWS, instance, tiny_config
from tests.training.test_job_checks import slurm


@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_tasks_that_differ_from_devices_are_named_first(workflow, tiny):
    config = tiny_config(workflow, tiny)
    module, data = instance(config["model"]), instance(config["data"])
    with mock.patch.dict(os.environ, slurm(2)), pytest.raises(UserError, match="SLURM has started 2"):
        running.trainer(devices=1, max_steps=1).fit(module, data)
    assert not data.rows
