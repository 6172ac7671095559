# One GPU, in bfloat16 mixed precision
trainer:
  accelerator: gpu
  devices: 1
  precision: bf16-mixed
