# Compacter: adapters made of Kronecker products
model:
  init_args:
    method: compacter
    learning_rate: 0.003
