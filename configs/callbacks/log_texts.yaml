# Also send tables of texts and pictures, which hold your data, to the logger
trainer:
  callbacks+:
    - class_path: lightning_lm.callbacks.LogTexts
