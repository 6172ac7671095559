"""Data that every machine has, so that a first run needs no download."""
