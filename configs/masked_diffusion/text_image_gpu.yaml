# For GPUs: photos as a pretrained VQ model's codes, with CIDEr-D and the CLIP score (not run; needs the vq extra)
model:
  class_path: lightning_lm.MaskedDiffusionModule
  init_args:
    width: 768
    layers: 12
    head_size: 64
    dropout: 0.1
    learning_rate: 0.0003
    schedule: cosine
    warmup_steps: 2000
    modality_dropout: 0.1
    modality_isolation: 0.1
    guidance: 2.0
    sampling_steps: 64
data:
  class_path: lightning_lm.TextImageDataModule
  init_args:
    train: hf:lmms-lab/flickr30k::test  # Its only split.
    column: caption
    tokenizer: openai-community/gpt2
    image_tokenizer: amused/amused-256
    image_size: 256
    channels: 3
    caption_length: 48
    val_share: 0.03
    batch_size: 64
    num_workers: 4
trainer:
  accelerator: gpu
  precision: bf16-mixed
  gradient_clip_val: 1.0
  max_steps: 100000
  check_val_every_n_epoch: null
  val_check_interval: 5000
  callbacks:
    - class_path: lightning_lm.callbacks.CheckpointPruner
    - class_path: lightning_lm.callbacks.SampleQuality
      init_args:
        count: 256
        encoder: facebook/dinov2-small
        clip: openai/clip-vit-base-patch32
checkpoints:
  every_n_steps: 5000
