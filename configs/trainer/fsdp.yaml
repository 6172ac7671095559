# All GPUs, with the model and optimizer sharded by FSDP2 (add --trainer.precision bf16-mixed for speed)
trainer:
  accelerator: auto
  devices: auto
  strategy:
    class_path: lightning_lm.FSDP2Strategy
