# Gap labels: is pythia-70m's doubt ignorance, or in the text? Pythia-410m says (about 15 minutes on two cores)
model:
  class_path: lightning_lm.DistanceHeadModule
  init_args:
    target: gap
    learning_rate: 0.002
    schedule: cosine
data:
  class_path: lightning_lm.DistanceHeadDataModule
  init_args:
    train: hf:wikimedia/wikipedia:20231101.simple
    small_model: EleutherAI/pythia-70m
    large_model: EleutherAI/pythia-410m
    block_size: 768
    max_document_tokens: 1536
    max_tokens: 100000
    val_share: 0.25
    batch_size: 128
    eval_batch_size: 4096
trainer:
  devices: 1
  max_epochs: 10
  check_val_every_n_epoch: 5
checkpoints:
  every_n_epochs: 5
