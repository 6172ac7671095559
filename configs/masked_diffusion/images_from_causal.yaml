# Pythia-70m learns with LoRA to draw and caption Fashion-MNIST (downloads both; about five minutes on two cores)
model:
  class_path: lightning_lm.MaskedDiffusionModule
  init_args:
    pretrained: EleutherAI/pythia-70m
    diffusion_block: 4
    method: lora
    learning_rate: 0.002
    schedule: linear
    warmup_steps: 20
    text_weight: 8.0
    modality_dropout: 0.1
    text_given: 0.5
    image_given: 0.1
    guidance: 2.0
    sampling_steps: 16
data:
  class_path: lightning_lm.TextImageDataModule
  init_args:
    train: hf:zalando-datasets/fashion_mnist
    column: label
    class_names: [t-shirt, trouser, pullover, dress, coat, sandal, shirt, sneaker, bag, ankle boot]
    image_tokenizer: kmeans
    image_size: 28
    patch_size: 7
    codebook_size: 256
    val_share: 0.02
    max_eval_rows: 512
    batch_size: 24
trainer:
  devices: 1
  gradient_clip_val: 1.0
  max_steps: 300
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  check_val_every_n_epoch: null
  val_check_interval: 150
  callbacks:
    - class_path: lightning_lm.callbacks.CheckpointPruner
    - class_path: lightning_lm.callbacks.SampleQuality
      init_args:
        count: 64
        every_n_steps: 300
checkpoints:
  every_n_steps: 300
