# UniPELT: gated LoRA, prefix and adapter together
model:
  init_args:
    method: unipelt
    learning_rate: 0.0003
