"""`0.1.0-audit` is what that release's `validate -c memorization/audit` wrote for a stored text and model."""

import shutil
from pathlib import Path

import pytest

from lightning_lm import MemorizationDataModule, RunFolder, last_checkpoint
from lightning_lm.report import write_report
from tests.running import refusal

STORED = Path(__file__).parent


def test_an_audit_of_the_first_release_opens(capsys):
    run = RunFolder(shutil.copytree(STORED / "0.1.0-audit", "audit"))
    finding = write_report([run]).finding
    assert finding.startswith("In this audit, the model recites 0% of 8 sequences of the given text exactly")
    assert len(run.table("sequences")) == 8 and run.config()["data"]["init_args"]["audit"]
    assert "lightning-lm audit MODEL" in refusal(capsys, "validate", "-c", "audit/config.yaml")


def test_a_stored_data_module_opens_without_the_option():
    shutil.copytree(STORED / "0.1.0", ".", dirs_exist_ok=True)
    data = MemorizationDataModule.load_from_checkpoint(last_checkpoint("runs/memorization"))
    assert data.block_size == 40 and "audit" not in data.hparams


@pytest.mark.parametrize("folder", sorted(STORED.glob("*/audited")), ids=lambda folder: folder.parent.name)
def test_a_stored_audit_opens(folder):
    run = RunFolder(shutil.copytree(folder, "audit"))
    finding = write_report([run]).finding
    assert " of 6 documents" in finding and f"{run.summary()['membership/blind/auroc']:.2f}" in finding
