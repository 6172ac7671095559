# A 124M GPT-2 on WikiText-103 with four levels of duplication, for a GPU (not run at this size)
model:
  class_path: lightning_lm.MemorizationModule
  init_args:
    layers: 12
    width: 768
    heads: 12
    learning_rate: 0.0006
    weight_decay: 0.1
    schedule: cosine
    warmup_steps: 500
    compile: true
data:
  class_path: lightning_lm.MemorizationDataModule
  init_args:
    train: hf:Salesforce/wikitext:wikitext-103-raw-v1:train
    tokenizer: openai-community/gpt2
    join: true
    document_end: nothing
    block_size: 256
    val_share: 0.01
    duplication: [[0.005, 4], [0.002, 16], [0.001, 64], [0.0005, 256]]
    batch_size: 128
    num_workers: 2
trainer:
  accelerator: gpu
  devices: 1
  precision: bf16-mixed
  gradient_clip_val: 1.0
  max_epochs: 10
  val_check_interval: 0.25
  callbacks:
    - class_path: lightning_lm.callbacks.CheckpointPruner
      init_args:
        keep_last: 2
    - class_path: lightning_lm.callbacks.GenerationMetrics
      init_args:
        sample_size: 200
        batch_size: 256
checkpoints:
  every_n_steps: 1000
