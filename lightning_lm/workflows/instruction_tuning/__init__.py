"""Teaching a pretrained model to answer, with any of the common tuning methods."""
