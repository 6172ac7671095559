# DistilBERT, fine-tuned into a diffusion model on WikiText-2 (downloads both; a GPU helps)
model:
  class_path: lightning_lm.MaskedDiffusionModule
  init_args:
    pretrained: distilbert/distilbert-base-uncased
    time_sampling: count
    learning_rate: 0.0001
    schedule: cosine
    warmup_steps: 50
data:
  class_path: lightning_lm.MaskedDiffusionDataModule
  init_args:
    train: hf:Salesforce/wikitext:wikitext-2-raw-v1:train
    join: true
    block_size: 64
    max_eval_rows: 256
    batch_size: 16
trainer:
  devices: 1
  gradient_clip_val: 1.0
  max_steps: 1000
  check_val_every_n_epoch: null
  val_check_interval: 200
  callbacks:
    - class_path: lightning_lm.callbacks.CheckpointPruner
checkpoints:
  every_n_steps: 200
