"""From a user's files to batches: sources, tokenizers, packing and the resumable sampler."""
