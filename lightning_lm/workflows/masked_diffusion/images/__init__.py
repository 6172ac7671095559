"""All that masked diffusion does with pictures."""
