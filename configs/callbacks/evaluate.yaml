# Tasks before training and at each validation (--trainer.callbacks.tasks names others, or files of your own)
trainer:
  callbacks+:
    - class_path: lightning_lm.callbacks.Evaluate
      init_args:
        tasks: arc_easy,lambada_openai
        limit: 500
