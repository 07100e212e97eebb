"""Models by name and data by path, as the commands `accelerate` and `shrink` take them."""
