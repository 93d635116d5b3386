"""Plans an epoch from the lengths of its examples. Nothing in this package does I/O.

A checkpoint is a position in a plan, so any change to the resulting order needs a new checkpoint version.
docs/epochs.md explains the method.
"""
