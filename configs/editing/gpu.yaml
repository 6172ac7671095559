# For a GPU: GPT-2 XL on CounterFact, with the paper's rank (has run only shrunk)
model:
  class_path: lightning_lm.EditingModule
  init_args:
    pretrained: openai-community/gpt2-xl
    rank: 1920
    learning_rate: 0.00002
    warmup_steps: 100
data:
  class_path: lightning_lm.EditingDataModule
  init_args:
    train: hf:azhx/counterfact
    val_share: 0.02
    test_share: 0.05
    batch_size: 64
    eval_batch_size: 16
trainer:
  accelerator: gpu
  max_steps: 50000
  gradient_clip_val: 100.0
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  check_val_every_n_epoch: null
  val_check_interval: 500
  callbacks:
    - class_path: lightning_lm.callbacks.CheckpointPruner
      init_args:
        keep_last: 9  # With this patience, the best is among them.
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args:
        monitor: val/loss
        patience: 8
        check_on_train_epoch_end: false
checkpoints:
  every_n_steps: 500
