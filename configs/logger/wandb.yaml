# Also log to Weights & Biases, with sample tables; a resumed run continues there
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: lightning-lm
