"""Tasks, the training loop, optimisers, checkpoints and devices."""
