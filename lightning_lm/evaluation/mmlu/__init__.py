"""MMLU: its questions, and the exam that a model sits."""
