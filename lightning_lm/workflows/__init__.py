"""One folder per research workflow."""
