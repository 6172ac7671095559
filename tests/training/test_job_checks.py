"""A job that does not fit the Trainer's settings is named before any long work."""

import os
from unittest import mock

import pytest
import torch

from lightning_lm import FSDP2Strategy, UserError
from lightning_lm.training.job_checks import check_job, require_precision
from tests import running
from tests.contracts.discovery import tiny_config


def slurm(tasks, nodes=1, srun=True):
    job = {"NTASKS": tasks, "NTASKS_PER_NODE": tasks // nodes, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    step = {"STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": nodes} if srun else {}
    return {f"SLURM_{name}": str(value) for name, value in (job | step).items()}


def torchrun(tasks):
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0"}
    return {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": str(tasks), "GROUP_WORLD_SIZE": "1", **ranks}


def check(job, devices, nodes):
    with mock.patch.dict(os.environ, job):
        check_job(
            running.trainer(devices=devices, num_nodes=nodes, strategy=FSDP2Strategy() if devices > 1 else "auto")
        )


@pytest.mark.parametrize(
    ("job", "devices", "nodes", "message"),
    [
        (slurm(2), 1, 1, "SLURM has started 2 on 1 node.*devices=2 and num_nodes=1"),
        (slurm(1), 4, 1, "--ntasks-per-node=4"),
        (slurm(4, nodes=2), 4, 1, "devices=2 and num_nodes=2"),
        (slurm(4, srun=False), 4, 1, "with srun"),
        (torchrun(2), 4, 1, "torchrun has started 2.*--nproc-per-node=4"),
    ],
)
def test_tasks_that_differ_from_devices_are_named(job, devices, nodes, message):
    with pytest.raises(UserError, match=message):
        check(job, devices, nodes)


@pytest.mark.parametrize(
    ("job", "devices", "nodes"),
    [(slurm(8, nodes=2), 4, 2), (slurm(4, srun=False), 1, 1), (torchrun(2), 2, 1), ({}, 2, 1)],
)
def test_a_job_that_fits_is_accepted(job, devices, nodes):
    check(job, devices, nodes)


def test_the_command_names_tasks_that_are_not_counted_by_node(tiny, capsys):
    with mock.patch.dict(os.environ, SLURM_NTASKS="2"):
        words = "fit", "--trainer.default_root_dir=run"
        assert "--ntasks-per-node=2" in running.refusal(capsys, *words, config=tiny_config("memorization", tiny))


@pytest.mark.parametrize(
    ("capability", "lacks"),
    [((7, 5), ["bf16-mixed", "bf16-true", "transformer-engine"]), ((8, 0), ["transformer-engine"]), ((9, 0), [])],
)
def test_a_precision_that_the_card_lacks_is_named(capability, lacks, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Card")
    for precision in ("32-true", "16-mixed", "bf16-mixed", "bf16-true", "transformer-engine"):
        if precision in lacks:
            with pytest.raises(UserError, match=f"precision='{precision}'.* the Card .*32-true"):
                require_precision(precision, torch.device("cuda", 0))
        else:
            require_precision(precision, torch.device("cuda", 0))
