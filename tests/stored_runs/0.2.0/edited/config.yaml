model: gpt2-0-initializer_range-0.2
edits: null
method: memit
settings:
  steps: 10
  rate: 0.3
  clip: 0.75
  prefixes: 2
  kl_weight: 0.0625
  decay: 0.5
  preserve: 1.3
batch_size: null
layers: null
trace: null
corpus: text that the model writes
column: null
seed: 0
dtype: null
