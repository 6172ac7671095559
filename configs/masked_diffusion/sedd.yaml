# The recipe masked_diffusion/longer with SEDD's score entropy and the analytic sampler
model:
  class_path: lightning_lm.MaskedDiffusionModule
  init_args:
    parameterization: sedd
    time_conditioning: true
    learning_rate: 0.002
    schedule: cosine
    warmup_steps: 50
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
  max_steps: 2800
  check_val_every_n_epoch: null
  val_check_interval: 400
  callbacks:
    - class_path: lightning_lm.callbacks.SampleQuality
      init_args:
        judge: null
        count: 8
checkpoints:
  every_n_steps: 400
