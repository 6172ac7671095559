"""Changing one fact in a trained model with a learned editor: MEND (Mitchell et al. 2022)."""
