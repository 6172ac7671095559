"""What ROME, MEMIT and AlphaEdit share: where a fact is written, its key, and the state that it should give."""
