# distilgpt2 on CounterFact: give --data.train and --data.test (half an hour to train, and 20 minutes to test)
model:
  class_path: lightning_lm.EditingModule
  init_args:
    pretrained: distilbert/distilgpt2
    edit_weight: 0.25
    learning_rate: 0.0002
    schedule: cosine
    warmup_steps: 10
    finetune_up_to: 1  # For groups of edits, the baselines take far longer than the editor.
data:
  class_path: lightning_lm.EditingDataModule
  init_args:
    train: hf:azhx/counterfact
    val_share: 0.007
    max_eval_rows: 500
    batch_size: 16
    eval_batch_size: 32
trainer:
  devices: 1
  max_steps: 400
  gradient_clip_val: 100.0
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  check_val_every_n_epoch: null
  val_check_interval: 100
  callbacks:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args:
        monitor: val/loss
        patience: 2
        check_on_train_epoch_end: false
checkpoints:
  every_n_steps: 100
