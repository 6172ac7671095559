"""Which of a set of documents a model has memorized, and whether it was trained on them."""
