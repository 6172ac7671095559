# MDLM's settings for One Billion Words: BERT's tokenizer, a sentence a row (not run at full size)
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
    train: hf:dvruette/lm1b::train
    val: hf:dvruette/lm1b::test
    tokenizer: google-bert/bert-base-uncased
    overlong: cut
    block_size: 128
    batch_size: 512
    num_workers: 2
trainer:
  accelerator: gpu
  devices: 1
  precision: bf16-mixed
  accumulate_grad_batches: 1  # With batch_size, a global batch of 512. Divide it by the number of GPUs.
  gradient_clip_val: 1.0
  max_steps: 1000000
  check_val_every_n_epoch: null
  val_check_interval: 10000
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
