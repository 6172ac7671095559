seed_everything: 0
model:
  class_path: lightning_lm.EditingModule
  init_args:
    pretrained: gpt2-0-initializer_range-0.2
    target_modules: null
    rank: 4
    edit_weight: 0.25
    step_rate_share: 0.1
    many_edits:
    - 2
    finetune_nats: 2.0
    finetune_steps: 2
    finetune_up_to: null
    max_skipped_steps: 20
    revision: null
    dtype: float32
    quantization: null
    learning_rate: 0.001
    weight_decay: 0.0
    betas:
    - 0.9
    - 0.95
    optimizer: adamw
    schedule: cosine
    warmup_steps: 0
    schedule_cycles: 2
    schedule_power: 1.0
    decay_per_epoch: 0.95
    decay_after_epoch: 0
    drop_at_epoch: null
    init_from: null
    compile: false
    trust_remote_code: false
    seed: null
data:
  class_path: lightning_lm.EditingDataModule
  init_args:
    train: edits.jsonl
    test_share: 0.0
    edits_at_once: 1
    overfit_rows: null
    batch_size: 4
    val: null
    test: null
    predict: null
    val_share: 0.1
    tokenizer: null
    eval_batch_size: 3
    num_workers: 0
    seed: null
    max_rows: 21
    max_eval_rows: 4
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: false
  callbacks:
  - class_path: lightning.pytorch.callbacks.EarlyStopping
    init_args:
      monitor: val/loss
      min_delta: 0.0
      patience: 3
      verbose: false
      mode: min
      strict: true
      check_finite: true
      stopping_threshold: null
      divergence_threshold: null
      check_on_train_epoch_end: false
      log_rank_zero_only: false
  - class_path: lightning_lm.callbacks.EMA
    init_args:
      decay: 0.999
      warmup: true
      start_step: 0
      every_n_steps: 1
      offload: false
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 4
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: 100.0
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
checkpoints:
  every_n_steps: 4
  every_n_epochs: null
  count: null
  monitor: null
  mode: min
  background: null
