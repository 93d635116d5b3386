"""Writes a dataset's records, and any predictions for them, to one file that other tools read."""
