# SmolLM2-135M-Instruct learns with LoRA to answer in blocks of 4 tokens (downloads it; a GPU helps)
model:
  class_path: lightning_lm.MaskedDiffusionModule
  init_args:
    pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
    diffusion_block: 4
    method: lora
    rank: 16
    alpha: 32
    target_modules: ["*_proj"]
    learning_rate: 0.001
    schedule: linear
    warmup_steps: 5
    sampler: confidence
data:
  class_path: lightning_lm.InstructionDataModule
  init_args:
    train: builtin:python-docstrings
    block_size: 160
    max_eval_rows: 24
    batch_size: 4
    eval_batch_size: 4
trainer:
  devices: 1
  gradient_clip_val: 1.0
  max_steps: 80
  num_sanity_val_steps: 0
  log_every_n_steps: 5
  check_val_every_n_epoch: null
  val_check_interval: 40
checkpoints:
  every_n_steps: 40
