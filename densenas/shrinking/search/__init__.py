"""The plan, the greedy choice of moves, and the search under a budget."""
