"""Junctions, the graph that they form, genotypes and their cost."""
