"""The `shardio` command."""
