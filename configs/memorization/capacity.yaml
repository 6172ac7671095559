# How many bits does a parameter hold? Uniform random tokens; compare several sizes with report
model:
  class_path: lightning_lm.MemorizationModule
  init_args:
    width: 32
    learning_rate: 0.005
    weight_decay: 0.0
    schedule: cosine
    warmup_steps: 100
data:
  class_path: lightning_lm.MemorizationDataModule
  init_args:
    train: builtin:python-docs  # Only its characters are used, as the alphabet.
    tokenizer: characters
    block_size: 64
    random_share: 1.0
    random_kind: tokens
    max_rows: 512
    max_eval_rows: 128
    batch_size: 64
trainer:
  accelerator: cpu
  gradient_clip_val: 1.0
  max_epochs: 600
  check_val_every_n_epoch: 30
checkpoints:
  count: 5
