# A scaled adapter beside each feed-forward
model:
  init_args:
    method: parallel_adapter
    learning_rate: 0.0001
