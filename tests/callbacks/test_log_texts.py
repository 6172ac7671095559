import pytest
from PIL import Image

from lightning_lm.callbacks import LogTexts
from lightning_lm.training.metrics_log import log_pictures, log_table
from tests import running
from tests.recording_logger import RecordingLogger


@pytest.mark.parametrize("asked", [False, True])
def test_tables_and_pictures_go_to_a_logger_only_on_request(asked):
    logger = RecordingLogger()
    trainer = running.trainer(logger=logger, callbacks=[LogTexts()] * asked)
    log_table(trainer, "samples", [{"text": "mine"}])
    log_table(trainer, "ledger", [{"text": "mine"}], large=True)
    log_pictures(trainer, "drawn", [Image.new("L", (2, 2))], ["mine"])
    assert [(kind, sent["key"]) for kind, sent in logger.sent] == [("table", "samples"), ("image", "drawn")] * asked
