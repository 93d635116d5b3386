"""Writing: from records to a committed dataset. Begin with `write_dataset` in pipeline.py, which calls every step."""
