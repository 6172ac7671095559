"""Which sequences can be extracted from a model, from when, and does it forget them?"""
