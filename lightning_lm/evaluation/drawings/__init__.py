"""What judges drawings: their distance from real images, their copying of training images, and CLIP."""
