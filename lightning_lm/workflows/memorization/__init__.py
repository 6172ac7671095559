"""Which sequences can a model recite, from when, and does it forget them?"""
