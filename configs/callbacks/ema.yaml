# Evaluate, sample and export an exponential moving average of the weights
trainer:
  callbacks+:
    - class_path: lightning_lm.callbacks.EMA
      init_args:
        decay: 0.999
        warmup: true
