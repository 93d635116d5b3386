"""Datasets that are computed from other datasets once, and then found in a cache."""
