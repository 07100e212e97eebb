"""Find which connections of a densely connected network are worth their cost."""
