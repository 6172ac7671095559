"""The functions behind the commands, for use from Python."""
