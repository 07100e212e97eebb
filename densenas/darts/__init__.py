"""DARTS over connections: gates, bilevel steps and the threshold rule."""
