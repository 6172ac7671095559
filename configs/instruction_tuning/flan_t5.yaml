# LoRA on an encoder-decoder: flan-t5-base on Dolly, for one epoch (hours on a CPU; has run only shrunk)
model:
  class_path: lightning_lm.InstructionTuningModule
  init_args:
    pretrained: google/flan-t5-base
    method: lora
    learning_rate: 0.001
    schedule: linear
    warmup_steps: 30
data:
  class_path: lightning_lm.InstructionDataModule
  init_args:
    train: hf:databricks/databricks-dolly-15k
    block_size: 512
    val_share: 0.02
    batch_size: 16
trainer:
  devices: 1
  gradient_clip_val: 1.0
  max_epochs: 1
  check_val_every_n_epoch: null
  val_check_interval: 200
checkpoints:
  every_n_steps: 200
