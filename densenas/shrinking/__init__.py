"""Post-training compression: structured pruning and low-rank factorisation, within a budget."""
