# BitFit: the biases alone, added where the model has none
model:
  init_args:
    method: bitfit
    learning_rate: 0.0003
