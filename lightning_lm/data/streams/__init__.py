"""Training on a corpus that is read as the run goes, and is never stored."""
