# For eight GPUs: Pythia-1.4B learns blocks of 16 tokens on a billion tokens of FineWeb-Edu (has run only shrunk)
model:
  class_path: lightning_lm.MaskedDiffusionModule
  init_args:
    pretrained: EleutherAI/pythia-1.4b
    diffusion_block: 16
    learning_rate: 0.00005
    schedule: cosine
    warmup_steps: 200
data:
  class_path: lightning_lm.MaskedDiffusionDataModule
  init_args:
    train: hf:HuggingFaceFW/fineweb-edu:sample-10BT:train
    join: true
    block_size: 1025  # The first token is only read, and 64 blocks follow it.
    val_share: 0.001
    max_eval_rows: 1024
    batch_size: 8
    num_workers: 2
trainer:
  accelerator: gpu
  devices: auto
  precision: bf16-mixed
  strategy:
    class_path: lightning_lm.FSDP2Strategy
    init_args:
      activation_checkpointing: true
  accumulate_grad_batches: 4
  gradient_clip_val: 1.0
  max_steps: 4000
  check_val_every_n_epoch: null
  val_check_interval: 2000
  callbacks:
    - class_path: lightning_lm.callbacks.CheckpointPruner
    - class_path: lightning_lm.callbacks.SampleQuality
      init_args:
        judge: openai-community/gpt2-large
        length: 256
checkpoints:
  every_n_steps: 500
