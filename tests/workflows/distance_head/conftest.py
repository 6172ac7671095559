import pytest

from lightning_lm import DistanceHeadDataModule
from tests.workflows.distance_head.tiny import models


@pytest.fixture
def make_data(tiny):
    def make(train=None, **options):
        limits = {"block_size": 40, "max_tokens": 2500, "max_document_tokens": 100, "val_share": 0.3, "batch_size": 64}
        return DistanceHeadDataModule(train or tiny.text, **{**models(tiny), **limits, **options})

    return make


@pytest.fixture
def no_model_loads(monkeypatch):
    def forbid():
        monkeypatch.setattr("lightning_lm.runs.pretrained.load_model", lambda *_, **__: pytest.fail("loaded"))

    return forbid
