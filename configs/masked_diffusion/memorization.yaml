# Does diffusion memorize sooner? Run this and memorization/beside_diffusion, then report on both
model:
  class_path: lightning_lm.MaskedDiffusionModule
  init_args:
    layers: 2
    width: 64
    condition_width: 8
    learning_rate: 0.004
    schedule: linear
    warmup_steps: 20
data:
  class_path: lightning_lm.MemorizationDataModule
  init_args:
    train: builtin:python-docs
    join: true
    document_end: newline
    block_size: 48
    max_rows: 40
    max_eval_rows: 20
    batch_size: 10
trainer:
  accelerator: cpu
  gradient_clip_val: 1.0
  max_epochs: 300
  check_val_every_n_epoch: 10
  log_every_n_steps: 4
  callbacks:
    - class_path: lightning_lm.callbacks.GenerationMetrics
      init_args:
        prompt_length: 16
        continuation_length: 32
        text_metrics: false
checkpoints:
  count: 5
