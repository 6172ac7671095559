# The last block alone, or the layers in --model.targets
model:
  init_args:
    method: layer_tuning
    learning_rate: 0.0001
