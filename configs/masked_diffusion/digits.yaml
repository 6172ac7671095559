# One model draws, captions and inpaints handwritten digits (no downloads, ten to twenty minutes on two cores)
model:
  class_path: lightning_lm.MaskedDiffusionModule
  init_args:
    width: 96
    learning_rate: 0.003
    schedule: cosine
    warmup_steps: 50
    time_sampling: count
    eval_draws: 4
    text_weight: 8.0
    modality_dropout: 0.1
    text_given: 0.5
    image_given: 0.1
    guidance: 2.0
data:
  class_path: lightning_lm.TextImageDataModule
  init_args:
    train: builtin:digits
    image_tokenizer: pixels
    image_size: 8
    levels: 5
    batch_size: 32
trainer:
  accelerator: cpu
  gradient_clip_val: 1.0
  max_steps: 4000
  check_val_every_n_epoch: null
  val_check_interval: 500
  callbacks:
    - class_path: lightning_lm.callbacks.SampleQuality
      init_args:
        count: 180
        every_n_steps: 4000
checkpoints:
  every_n_steps: 500
