"""Training data: pairs of images, their cache, degradations and patches."""
