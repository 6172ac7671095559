# Prompt tuning: 20 learned embeddings before the input
model:
  init_args:
    method: prompt_tuning
    learning_rate: 0.01
