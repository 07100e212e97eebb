"""Repair: sequential layer-wise reconstruction by least squares."""
