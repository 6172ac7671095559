# MMLU before training and at each validation, on a fixed 1,000 questions (--trainer.callbacks.data names a folder)
trainer:
  callbacks+:
    - class_path: lightning_lm.callbacks.MMLU
      init_args:
        data: hf:cais/mmlu
        sample_size: 1000
