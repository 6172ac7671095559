"""A logger that takes all that W&B's does, and keeps it."""

from lightning.pytorch.loggers import Logger


class RecordingLogger(Logger):
    name, version = "recording", 0

    def __init__(self):
        super().__init__()
        self.sent = []

    def log_hyperparams(self, params):
        self.sent.append(("hyperparams", dict(params)))

    def log_metrics(self, metrics, step=None):
        self.sent.append(("metrics", dict(metrics)))

    def log_table(self, **table):
        self.sent.append(("table", table))

    def log_text(self, **table):
        self.sent.append(("text", table))

    def log_image(self, **images):
        self.sent.append(("image", images))
