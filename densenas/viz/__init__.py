"""Block graphs and charts."""
