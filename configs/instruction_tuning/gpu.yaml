# For eight GPUs: every weight of a 7B model on Tülu 3, with FSDP2, and MMLU as it goes (has run only shrunk)
model:
  class_path: lightning_lm.InstructionTuningModule
  init_args:
    pretrained: allenai/OLMo-2-1124-7B
    method: full
    chat_format: markers
    learning_rate: 0.00002
    weight_decay: 0.0
    schedule: linear
    warmup_steps: 200
data:
  class_path: lightning_lm.InstructionDataModule
  init_args:
    train: hf:allenai/tulu-3-sft-mixture
    block_size: 2048
    val_share: 0.001
    batch_size: 4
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
  max_epochs: 2
  check_val_every_n_epoch: null
  val_check_interval: 2000
  callbacks:
    - class_path: lightning_lm.callbacks.CheckpointPruner
    - class_path: lightning_lm.callbacks.MMLU
      init_args:
        data: hf:cais/mmlu
checkpoints:
  every_n_steps: 1000
