# flan-t5-small on questions in zsRE's format: give --data.train and --data.test (has run only shrunk)
model:
  class_path: lightning_lm.EditingModule
  init_args:
    pretrained: google/flan-t5-small
    learning_rate: 0.0002
    schedule: cosine
    warmup_steps: 10
    finetune_up_to: 25
data:
  class_path: lightning_lm.EditingDataModule
  init_args:
    train: zsre_mend_train.json
    val_share: 0.02
    max_eval_rows: 500
    batch_size: 16
    eval_batch_size: 32
trainer:
  devices: 1
  max_steps: 3000
  gradient_clip_val: 100.0
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  check_val_every_n_epoch: null
  val_check_interval: 200
  callbacks:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args:
        monitor: val/loss
        patience: 5
        check_on_train_epoch_end: false
checkpoints:
  every_n_steps: 200
