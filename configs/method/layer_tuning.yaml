# The last block alone, or the layers in --model.target_modules
model:
  init_args:
    method: layer_tuning
    learning_rate: 0.0001
