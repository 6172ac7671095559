"""A probe of a small model that predicts what a large one would do (Ahdritz et al. 2024)."""
