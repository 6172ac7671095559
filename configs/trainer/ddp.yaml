# All GPUs, each with a whole copy of the model (add --trainer.precision bf16-mixed for speed)
trainer:
  accelerator: auto
  devices: auto
  strategy: ddp
