"""The samples that a network is measured on, and the statistics of its layers."""
