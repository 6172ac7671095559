# Fashion-MNIST as 49 k-means patches an image, captioned by class (downloads it; about half an hour on two cores)
model:
  class_path: lightning_lm.MaskedDiffusionModule
  init_args:
    width: 128
    layers: 4
    learning_rate: 0.003
    schedule: cosine
    warmup_steps: 100
    time_sampling: count
    text_weight: 8.0
    modality_dropout: 0.1
    text_given: 0.5
    image_given: 0.1
    guidance: 2.0
data:
  class_path: lightning_lm.TextImageDataModule
  init_args:
    train: hf:zalando-datasets/fashion_mnist
    column: label
    class_names: [t-shirt, trouser, pullover, dress, coat, sandal, shirt, sneaker, bag, ankle boot]
    image_tokenizer: kmeans
    image_size: 28
    patch_size: 4
    codebook_size: 512
    val_share: 0.02
    batch_size: 64
trainer:
  devices: 1
  gradient_clip_val: 1.0
  max_steps: 4000
  check_val_every_n_epoch: null
  val_check_interval: 1000
  callbacks:
    - class_path: lightning_lm.callbacks.SampleQuality
      init_args:
        count: 400
        encoder: facebook/dinov2-small
        every_n_steps: 4000
checkpoints:
  every_n_steps: 1000
