"""The ways of making an edit, one in each file."""
