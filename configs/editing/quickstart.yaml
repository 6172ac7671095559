# An editor learns to change what distilgpt2 says of a country (under three minutes on two cores)
model:
  class_path: lightning_lm.EditingModule
  init_args:
    pretrained: distilbert/distilgpt2
    edit_weight: 0.25
    learning_rate: 0.0006
    schedule: cosine
    warmup_steps: 3
data:
  class_path: lightning_lm.EditingDataModule
  init_args:
    train: builtin:facts
    val_share: 0.1
    test_share: 0.2
    max_eval_rows: 24
    batch_size: 8
    eval_batch_size: 32
trainer:
  devices: 1
  max_steps: 40
  gradient_clip_val: 100.0
  num_sanity_val_steps: 0
  log_every_n_steps: 5
  check_val_every_n_epoch: null
  val_check_interval: 20
checkpoints:
  every_n_steps: 20
