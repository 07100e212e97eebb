"""What a network has lost beside its original, with no labels: a measure for each kind."""
