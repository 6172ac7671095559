"""PyTorch Lightning workflows and callbacks for language-model research."""

__version__ = "0.1.0"
