# A tiny GPT-2 learns 90 passages by heart (no downloads, under two minutes on two cores)
model:
  class_path: lightning_lm.MemorizationModule
  init_args:
    learning_rate: 0.004
    schedule: exponential
    decay_after_epoch: 45
data:
  class_path: lightning_lm.MemorizationDataModule
  init_args:
    train: builtin:python-docs
    join: true
    document_end: newline
    block_size: 100
    max_rows: 90
    max_eval_rows: 90
    batch_size: 10
    eval_batch_size: 45
trainer:
  accelerator: cpu
  max_epochs: 72
  check_val_every_n_epoch: 3
  gradient_clip_val: 1.0
  log_every_n_steps: 9
  callbacks:
    - class_path: lightning_lm.callbacks.GenerationMetrics
checkpoints:
  every_n_epochs: 9
