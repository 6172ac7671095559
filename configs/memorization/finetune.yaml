# How soon does fine-tuning make a pretrained model recite its data? (downloads distilgpt2)
model:
  class_path: lightning_lm.MemorizationModule
  init_args:
    pretrained: distilbert/distilgpt2
    learning_rate: 0.0003
    schedule: cosine
    warmup_steps: 10
data:
  class_path: lightning_lm.MemorizationDataModule
  init_args:
    train: hf:Salesforce/wikitext:wikitext-2-raw-v1:train
    join: true
    document_end: newline
    block_size: 100
    max_rows: 24
    max_eval_rows: 24
    batch_size: 4
trainer:
  gradient_clip_val: 1.0
  devices: 1
  max_epochs: 20
  check_val_every_n_epoch: 4
  log_every_n_steps: 6
  callbacks:
    - class_path: lightning_lm.callbacks.CheckpointPruner
      init_args:
        keep_last: 2
    - class_path: lightning_lm.callbacks.GenerationMetrics
checkpoints:
  count: 5
