"""DARTS, the rules that derive a genotype, repair, and control genotypes."""
