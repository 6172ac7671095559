"""Block diffusion (Arriola et al. 2025): diffusion inside a block, and causal attention between blocks."""
