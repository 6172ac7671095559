# Does pythia-70m copy a hint more when it is ignorant? No training: validate -c distance_head/in_context
model:
  class_path: lightning_lm.InContextTestModule
  init_args:
    target: gap
data:
  class_path: lightning_lm.DistanceHeadDataModule
  init_args:
    # As in distance_head/pythia, whose store it shares.
    train: hf:wikimedia/wikipedia:20231101.simple
    small_model: EleutherAI/pythia-70m
    large_model: EleutherAI/pythia-410m
    block_size: 768
    max_document_tokens: 1536
    max_tokens: 100000
    val_share: 0.25
    max_eval_rows: 200
    eval_batch_size: 1
trainer:
  devices: 1
