# The model off the shelf, for validate and test
model:
  init_args:
    method: none
