# Every weight
model:
  init_args:
    method: full
    learning_rate: 0.00002
