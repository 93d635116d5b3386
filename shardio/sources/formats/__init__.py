"""The input formats. Each is a `base.InputFormat`, and is listed in `shardio.sources.registry`."""
