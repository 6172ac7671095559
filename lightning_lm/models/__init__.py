"""Loading, building and scoring Hugging Face models."""
