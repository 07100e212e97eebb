"""Configuration, the run folder, the model file, and the stages over them."""
