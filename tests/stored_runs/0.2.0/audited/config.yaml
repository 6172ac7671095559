model: runs/memorization
data: a list
control: a list
column: null
documents: lines
prefix_length: 8
suffix_length: 8
stride: 4
temperature: 1.0
top_k: null
top_p: 1.0
membership_length: null
verbatim_only: false
dtype: null
quantization: null
ema: true
