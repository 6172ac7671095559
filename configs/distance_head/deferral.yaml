# A probe of distilgpt2 learns which tokens are worth handing to GPT-2 (about ten minutes on two cores)
model:
  class_path: lightning_lm.DistanceHeadModule
  init_args:
    target: loss_saved
    residual: true
    learning_rate: 0.001
    schedule: cosine
data:
  class_path: lightning_lm.DistanceHeadDataModule
  init_args:
    train: builtin:python-docs
    small_model: distilbert/distilgpt2
    large_model: openai-community/gpt2
    layers: [3]  # The middle one, which says more than the last.
    block_size: 128
    max_tokens: 80000
    val_share: 0.2
    batch_size: 256
    eval_batch_size: 4096
trainer:
  devices: 1
  max_epochs: 6
  check_val_every_n_epoch: 3
checkpoints:
  every_n_epochs: 6
