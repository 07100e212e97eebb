"""Search, derivation and retraining within a run, and their comparison with controls."""
