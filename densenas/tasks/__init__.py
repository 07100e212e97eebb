"""What a network is trained and scored on: the interface, and the built-in tasks."""
