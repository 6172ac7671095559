"""The request to send texts and images to the Trainer's loggers."""

import lightning as L


class LogTexts(L.Callback):
    """A callback that lets tables of texts and pictures go to loggers that take them, as W&B does.

    Without it, loggers get only numbers. Recitations, samples, edits and pictures hold training data, or text that a
    model has learned from it.
    """

    sends_texts_to_loggers = True
