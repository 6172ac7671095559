# Are repeated sequences memorized sooner? Copies of 1, 4 and 16 in one run (minutes on two cores)
model:
  class_path: lightning_lm.MemorizationModule
  init_args:
    learning_rate: 0.004
    schedule: cosine
    warmup_steps: 20
data:
  class_path: lightning_lm.MemorizationDataModule
  init_args:
    train: hf:Salesforce/wikitext:wikitext-2-raw-v1:train
    join: true
    document_end: newline
    block_size: 100
    max_rows: 500
    max_eval_rows: 90
    duplication: [[0.06, 4], [0.03, 16]]
    batch_size: 10
    eval_batch_size: 45
trainer:
  accelerator: cpu
  gradient_clip_val: 1.0
  max_epochs: 40
  callbacks:
    - class_path: lightning_lm.callbacks.GenerationMetrics
checkpoints:
  count: 5
