# The quickstart for 250 steps, and tested on many edits at once too (ten to twenty minutes on two cores)
model:
  class_path: lightning_lm.EditingModule
  init_args:
    pretrained: distilbert/distilgpt2
    edit_weight: 0.25
    learning_rate: 0.0002
    schedule: cosine
    warmup_steps: 10
    many_edits: [5, 15]
data:
  class_path: lightning_lm.EditingDataModule
  init_args:
    train: builtin:facts
    val_share: 0.1
    test_share: 0.2
    max_eval_rows: 64
    batch_size: 16
    eval_batch_size: 32
trainer:
  devices: 1
  max_steps: 250
  gradient_clip_val: 100.0
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  check_val_every_n_epoch: null
  val_check_interval: 50
  callbacks:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args:
        monitor: val/loss
        patience: 3
        check_on_train_epoch_end: false
checkpoints:
  every_n_steps: 50
