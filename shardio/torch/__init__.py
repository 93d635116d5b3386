"""The PyTorch layer: the only package that imports torch."""
