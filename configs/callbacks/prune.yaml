# Keep only the last two checkpoints, and the best one if a metric is monitored
trainer:
  callbacks+:
    - class_path: lightning_lm.callbacks.CheckpointPruner
      init_args:
        keep_last: 2
