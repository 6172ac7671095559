# Prefix tuning: 20 learned keys and values in every layer
model:
  init_args:
    method: prefix_tuning
    learning_rate: 0.003
