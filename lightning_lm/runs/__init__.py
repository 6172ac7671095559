"""What is on disk: the files that runs and commands write."""
