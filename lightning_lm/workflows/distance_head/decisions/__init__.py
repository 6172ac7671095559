"""What is done with a trained probe: answers are trusted or withheld, and tokens are handed to the large model."""
