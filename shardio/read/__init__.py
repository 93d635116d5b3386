"""Turns stored frames into records and padded arrays. Nothing in this package imports torch."""
