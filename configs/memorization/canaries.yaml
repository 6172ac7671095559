# How exposed is a secret that appears 1, 4 or 16 times an epoch?
model:
  class_path: lightning_lm.MemorizationModule
  init_args:
    learning_rate: 0.003
    schedule: cosine
    warmup_steps: 20
data:
  class_path: lightning_lm.MemorizationDataModule
  init_args:
    train: hf:Salesforce/wikitext:wikitext-2-raw-v1:train
    join: true
    document_end: newline
    block_size: 100
    max_rows: 1000
    max_eval_rows: 90
    canaries: 8
    canary_format: "My secret code is ######"
    canary_repeats: [1, 4, 16]
    batch_size: 16
    eval_batch_size: 45
trainer:
  accelerator: cpu
  gradient_clip_val: 1.0
  max_epochs: 15
  callbacks:
    - class_path: lightning_lm.callbacks.GenerationMetrics
      init_args:
        text_metrics: false
checkpoints:
  count: 5
