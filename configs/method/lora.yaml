# LoRA on the query and value matrices
model:
  init_args:
    method: lora
    learning_rate: 0.0003
