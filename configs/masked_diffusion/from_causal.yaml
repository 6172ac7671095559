# distilgpt2, turned into a diffusion model of blocks of 4 tokens (downloads it; about twelve minutes on two cores)
model:
  class_path: lightning_lm.MaskedDiffusionModule
  init_args:
    pretrained: distilbert/distilgpt2
    diffusion_block: 4
    dropout: 0.0
    learning_rate: 0.0002
    schedule: linear
    warmup_steps: 10
data:
  class_path: lightning_lm.MaskedDiffusionDataModule
  init_args:
    train: builtin:python-docs
    join: true
    document_end: newline
    block_size: 65  # The first token is only read, and 16 blocks follow it.
    max_eval_rows: 64
    batch_size: 4
    eval_batch_size: 8
trainer:
  devices: 1
  gradient_clip_val: 1.0
  max_steps: 330
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  check_val_every_n_epoch: null
  val_check_interval: 110
  callbacks:
    - class_path: lightning_lm.callbacks.CheckpointPruner
checkpoints:
  every_n_steps: 110
