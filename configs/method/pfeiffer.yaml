# A bottleneck adapter after each feed-forward
model:
  init_args:
    method: pfeiffer
    learning_rate: 0.0003
