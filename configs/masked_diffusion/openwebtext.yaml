# MDLM's settings for OpenWebText: GPT-2's tokenizer, 1,024 tokens a row (not run at full size)
model:
  class_path: lightning_lm.MaskedDiffusionModule
  init_args:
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
    train: hf:Skylion007/openwebtext::train[:-100000]
    val: hf:Skylion007/openwebtext::train[-100000:]
    tokenizer: openai-community/gpt2
    join: true
    framed: true
    block_size: 1024
    max_eval_rows: 8192
    batch_size: 64
    num_workers: 2
trainer:
  accelerator: gpu
  devices: 1
  precision: bf16-mixed
  accumulate_grad_batches: 8  # With batch_size, a global batch of 512. Divide it by the number of GPUs.
  gradient_clip_val: 1.0
  max_steps: 1000000
  check_val_every_n_epoch: null
  val_check_interval: 80000
  callbacks:
    - class_path: lightning_lm.callbacks.EMA
      init_args:
        decay: 0.9999
        warmup: true
    - class_path: lightning_lm.callbacks.CheckpointPruner
    - class_path: lightning_lm.callbacks.SampleQuality
      init_args:
        judge: openai-community/gpt2-large
checkpoints:
  every_n_steps: 2500
