"""Turns the concatenations of an ordinary model into junctions."""
