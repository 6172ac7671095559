"""The shipped recipes and overlays, as YAML files."""
