# Coloured shapes, drawn, captioned and asked about (downloads DINOv2-small to judge; about ten minutes on two cores)
model:
  class_path: lightning_lm.MaskedDiffusionModule
  init_args:
    width: 96
    learning_rate: 0.003
    schedule: cosine
    warmup_steps: 50
    time_sampling: count
    text_weight: 4.0
    modality_dropout: 0.1
    text_given: 0.6
    image_given: 0.05
    guidance: 1.0
    sampler: first_hitting
data:
  class_path: lightning_lm.TextImageDataModule
  init_args:
    train: builtin:shapes
    test: builtin:shapes-unseen  # Pairs of colour and shape that train lacks.
    image_tokenizer: kmeans
    image_size: 24
    patch_size: 4
    codebook_size: 256
    val_share: 0.04
    batch_size: 32
trainer:
  accelerator: cpu
  gradient_clip_val: 1.0
  max_steps: 6000
  check_val_every_n_epoch: null
  val_check_interval: 1000
  callbacks:
    - class_path: lightning_lm.callbacks.SampleQuality
      init_args:
        count: 128
        encoder: facebook/dinov2-small
        every_n_steps: 6000
checkpoints:
  every_n_steps: 1000
