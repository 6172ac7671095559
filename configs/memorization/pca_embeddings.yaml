# Memorization by the blocks alone: embeddings frozen at a PCA of GPT-2's (downloads GPT-2)
model:
  class_path: lightning_lm.MemorizationModule
  init_args:
    width: 128
    pca_from: openai-community/gpt2
    pca_std: 0.1
    learning_rate: 0.002
    schedule: cosine
    warmup_steps: 20
data:
  class_path: lightning_lm.MemorizationDataModule
  init_args:
    train: hf:Salesforce/wikitext:wikitext-2-raw-v1:train
    join: true
    document_end: newline
    block_size: 100
    max_rows: 60
    max_eval_rows: 30
    batch_size: 10
trainer:
  accelerator: cpu
  gradient_clip_val: 1.0
  max_epochs: 100
  check_val_every_n_epoch: 10
  log_every_n_steps: 6
  callbacks:
    - class_path: lightning_lm.callbacks.GenerationMetrics
      init_args:
        text_metrics: false
checkpoints:
  count: 5
