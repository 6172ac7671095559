# Also log the numbers to Weights & Biases; a resumed run continues there
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: lightning-lm
