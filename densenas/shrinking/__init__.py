"""From a trained network to a smaller one, within a budget."""
