"""Training on several ranks, one script for each framework. docs/distributed.md quotes them."""
