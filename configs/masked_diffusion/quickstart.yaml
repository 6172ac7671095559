# A small diffusion model learns to write, a character at a time (no downloads, under three minutes on two cores)
model:
  class_path: lightning_lm.MaskedDiffusionModule
  init_args:
    learning_rate: 0.002
    schedule: cosine
    warmup_steps: 50
    time_sampling: count
    eval_draws: 2
data:
  class_path: lightning_lm.MaskedDiffusionDataModule
  init_args:
    train: builtin:python-docs
    tokenizer: characters
    join: true
    document_end: newline
    block_size: 64
    val_share: 0.05
    batch_size: 32
trainer:
  accelerator: cpu
  gradient_clip_val: 1.0
  max_steps: 600
  check_val_every_n_epoch: null
  val_check_interval: 200
  callbacks:
    - class_path: lightning_lm.callbacks.SampleQuality
      init_args:
        judge: null
        count: 8
checkpoints:
  every_n_steps: 200
