# LoRA teaches SmolLM2-135M-Instruct to answer as Python's docstrings do (under three minutes on two cores)
model:
  class_path: lightning_lm.InstructionTuningModule
  init_args:
    pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
    method: lora
    learning_rate: 0.001
    schedule: cosine
    warmup_steps: 3
data:
  class_path: lightning_lm.InstructionDataModule
  init_args:
    train: builtin:python-docstrings
    block_size: 256
    max_eval_rows: 32
    batch_size: 4
    eval_batch_size: 8
trainer:
  devices: 1
  gradient_clip_val: 1.0
  max_steps: 48
  num_sanity_val_steps: 0
  log_every_n_steps: 4
  check_val_every_n_epoch: null
  val_check_interval: 16
checkpoints:
  every_n_steps: 16
