# The quickstart's model with the goldfish loss, which leaves out one token in four and prevents recitation
model:
  class_path: lightning_lm.MemorizationModule
  init_args:
    learning_rate: 0.004
    schedule: exponential
    decay_after_epoch: 45
    goldfish_k: 4
    goldfish_context: 13
data:
  class_path: lightning_lm.MemorizationDataModule
  init_args:
    train: hf:Salesforce/wikitext:wikitext-2-raw-v1:train
    join: true
    document_end: newline
    block_size: 100
    max_rows: 90
    max_eval_rows: 90
    batch_size: 10
    eval_batch_size: 45
trainer:
  accelerator: cpu
  gradient_clip_val: 1.0
  max_epochs: 80
  check_val_every_n_epoch: 4
  log_every_n_steps: 9
  callbacks:
    - class_path: lightning_lm.callbacks.GenerationMetrics
checkpoints:
  count: 5
