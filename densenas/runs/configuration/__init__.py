"""A run's settings, and the search spaces and tasks that they name."""
