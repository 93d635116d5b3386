"""Shardio beside the loaders that one would use instead, in a virtual environment of their own."""
