"""The ways of making edits, one in each file, behind the interface in `interface.py`."""
