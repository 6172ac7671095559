"""Conversations: read from any common layout, written in a chat template, and stored as examples."""
