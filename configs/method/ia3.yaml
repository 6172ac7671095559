# IA³: a learned scale on keys, values and feed-forward activations
model:
  init_args:
    method: ia3
    learning_rate: 0.003
