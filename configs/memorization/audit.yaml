# Does a pretrained model recite your text? No training: validate -c memorization/audit --data.train FILE
# Add --data.val with text of the same kind that the model cannot have seen, for membership scores.
model:
  class_path: lightning_lm.MemorizationModule
  init_args:
    pretrained: openai-community/gpt2
data:
  class_path: lightning_lm.MemorizationDataModule
  init_args:
    train: builtin:python-docs
    audit: true
    join: true
    document_end: newline
    block_size: 100
    max_rows: 200
    max_eval_rows: 200
    batch_size: 16
trainer:
  devices: 1
  callbacks:
    - class_path: lightning_lm.callbacks.GenerationMetrics
      init_args:
        sample_size: null
