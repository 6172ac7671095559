# The paper's setting, for GPUs: pythia-1.4b against pythia-12b, an MLP, balanced by token (not yet run; 41 GB of disk)
model:
  class_path: lightning_lm.DistanceHeadModule
  init_args:
    target: gap
    band: [2.0, 3.0]
    head: mlp
    learning_rate: 0.00003
    schedule: cosine
    warmup_steps: 100
data:
  class_path: lightning_lm.DistanceHeadDataModule
  init_args:
    train: hf:wikimedia/wikipedia:20231101.simple
    small_model: EleutherAI/pythia-1.4b
    large_model: EleutherAI/pythia-12b
    dtype: bfloat16
    device_map: auto
    block_size: 2048
    max_document_tokens: 2048
    max_tokens: 5000000
    balance: token
    max_eval_rows: 50000
    batch_size: 64
    eval_batch_size: 4096
trainer:
  accelerator: gpu
  devices: 1
  max_epochs: 10
  callbacks:
    - class_path: lightning_lm.callbacks.CheckpointPruner
checkpoints:
  every_n_epochs: 5
  monitor: val/loss
