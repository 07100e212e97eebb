"""Search, derivation and retraining over a run. Each goes on from, or repeats, what is there."""

SUPERNET = "search/supernet.safetensors"
"""What the search leaves in a run, and derivations read."""
