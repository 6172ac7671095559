"""Callbacks for any Lightning project."""
