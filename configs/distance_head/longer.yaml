# The quickstart on 50,000 tokens (about five minutes on two cores)
model:
  class_path: lightning_lm.DistanceHeadModule
  init_args:
    target: log_jsd
    append_entropy: true
    learning_rate: 0.003
    schedule: cosine
data:
  class_path: lightning_lm.DistanceHeadDataModule
  init_args:
    train: builtin:python-docs
    small_model: distilbert/distilgpt2
    large_model: openai-community/gpt2
    max_tokens: 50000
    val_share: 0.2
    batch_size: 256
    eval_batch_size: 4096
trainer:
  devices: 1
  max_epochs: 10
  check_val_every_n_epoch: 2
checkpoints:
  every_n_epochs: 5
