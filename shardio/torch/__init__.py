"""Datasets, batches and loaders for PyTorch. This is the only package that imports torch."""
