"""What every workflow shares: the base module, optimizers, sharding, checkpoints and the run folder."""
