# DPO on pairs of answers: fit --import preference_tuning.py -c recipe.yaml --data.train pairs.jsonl
model:
  class_path: preference_tuning.PreferenceModule
  init_args:
    learning_rate: 0.000005
    schedule: cosine
data:
  class_path: preference_tuning.PreferenceDataModule
  init_args:
    batch_size: 4
trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 1
