"""The `lightning-lm` command: argument handling only."""
