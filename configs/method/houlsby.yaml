# Bottleneck adapters after attention and feed-forward
model:
  init_args:
    method: houlsby
    learning_rate: 0.0003
