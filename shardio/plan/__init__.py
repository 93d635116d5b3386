"""Lengths in, batches out. Nothing here does I/O."""
