"""Training steps on fake tensors and fake ranks, which show the memory that the real ones would take."""
