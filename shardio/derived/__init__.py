"""Datasets that are made from others, once, and kept."""
