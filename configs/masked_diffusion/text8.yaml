# MDLM's settings for text8: characters, 256 a row, T = 1,000 (not run at full size)
model:
  class_path: lightning_lm.MaskedDiffusionModule
  init_args:
    diffusion_steps: 1000
    layers: 12
    width: 768
    head_size: 64
    dropout: 0.1
    learning_rate: 0.0003
    betas: [0.9, 0.999]
    weight_decay: 0.0
    warmup_steps: 2500
    compile: true
data:
  class_path: lightning_lm.MaskedDiffusionDataModule
  init_args:
    train: hf:afmck/text8::train
    val: hf:afmck/text8::validation
    tokenizer: characters
    join: true
    document_end: nothing
    block_size: 256
    batch_size: 256
    num_workers: 2
trainer:
  accelerator: gpu
  devices: 1
  precision: bf16-mixed
  accumulate_grad_batches: 2  # With batch_size, a global batch of 512. Divide it by the number of GPUs.
  gradient_clip_val: 1.0
  max_steps: 1000000
  check_val_every_n_epoch: null
  val_check_interval: 20000
  callbacks:
    - class_path: lightning_lm.callbacks.EMA
      init_args:
        decay: 0.9999
        warmup: true
    - class_path: lightning_lm.callbacks.CheckpointPruner
    - class_path: lightning_lm.callbacks.SampleQuality
      init_args:
        judge: null
checkpoints:
  every_n_steps: 2500
