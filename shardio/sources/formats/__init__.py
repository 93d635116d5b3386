"""The input formats. Each is a subclass of `base.InputFormat`, and is listed in `shardio.sources.registry`."""
